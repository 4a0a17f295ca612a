"""Plays episodes of an environment through the runtime, as an application would."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from rlserve.environments import Env
from rlserve.environments.fit import against_env
from rlserve.environments.masks import read_masks
from rlserve_runtime.compatibility.compare import require_fit
from rlserve_runtime.compatibility.report import Finding
from rlserve_runtime.compatibility.rules import Rule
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
    manifest = file_of(policy).manifest
    require_fit("The policy", "the environment", filter(_prevents_play, against_env(env, manifest)), {})
    for number in range(episodes):
        agent = policy.agent(seed, id=number, deterministic=deterministic)
        obs, info = env.reset(seed=seed + number)
        total, length, done = 0.0, 0, False
        while not done and length < max_steps:
            mask = read_masks(env, info, manifest.actions) or None
            if watch:
                watch(number, obs, mask)
            decision = agent.act(obs, mask)
            obs, reward, terminated, truncated, info = env.step(decision.action)
            total, length, done = total + float(reward), length + 1, bool(terminated or truncated)
        yield Episode(total, length, cut_short=not done)


def _prevents_play(finding: Finding) -> bool:
    """Seeing how a policy fares at another rate, or within other bounds, is a fair use of an evaluation."""
    return Rule[finding.rule] not in (Rule.CONTROL_PERIOD_CHANGED, Rule.ACTION_BOUNDS_WIDENED)
