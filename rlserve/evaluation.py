"""Plays episodes of an environment through the runtime, as an application would."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from rlserve.environments import Env, blaming_env
from rlserve.environments.fit import against_env
from rlserve.environments.masks import read_masks
from rlserve_runtime.compatibility.compare import require_fit
from rlserve_runtime.compatibility.rules import Rule
from rlserve_runtime.errors import InputError
from rlserve_runtime.policy import Policy, file_of


@dataclass(frozen=True)
class Episode:
    total_reward: float
    length: int
    cut_short: bool


def play(
    policy: Policy,
    env: Env,
    *,
    episodes: int,
    seed: int,
    deterministic: bool,
    max_steps: int,
    watch: Callable[[int, Any, Any], None] | None = None,
) -> Iterator[Episode]:
    """Episode `i` has the environment seed `seed + i` and the agent id `i`, so it depends on no other.

    Args:
        watch: Called before each decision, with the episode's number, the observation and the mask.
    """
    actions = file_of(policy).manifest.actions
    for number in range(episodes):
        agent = policy.agent(seed, id=number, deterministic=deterministic)
        total, length, done = 0.0, 0, False
        with blaming_env(f"In episode {number}"):
            obs, info = env.reset(seed=seed + number)
            while not done and length < max_steps:
                mask = read_masks(env, info, actions) or None
                if watch:
                    watch(number, obs, mask)
                obs, reward, terminated, truncated, info = env.step(agent.act(obs, mask).action)
                total, length, done = total + float(reward), length + 1, bool(terminated or truncated)
            if not math.isfinite(total):
                raise InputError(f"Its rewards add up to {total}. They must be finite.")
        yield Episode(total, length, cut_short=not done)


def require_playable(policy: Policy, env: Env) -> None:
    """Seeing how a policy fares at another rate, or within other bounds, is a fair use of an evaluation."""
    file, harmless = file_of(policy), (Rule.CONTROL_PERIOD_CHANGED, Rule.ACTION_BOUNDS_WIDENED, Rule.DTYPE_CHANGED)
    findings = [each for each in against_env(env, file.manifest) if Rule[each.rule] not in harmless]
    require_fit(file.name, "the environment", findings, {})
