"""Runs episodes of an environment through the runtime, as an application would."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from rlserve.environments import Env, blaming_env, policy_env
from rlserve.environments.contract import against_env
from rlserve.environments.masks import read_masks
from rlserve.environments.statistics import episode_statistics
from rlserve.ray_cluster import gather, sendable, shares
from rlserve_runtime.acting.policy import Policy, file_of, load
from rlserve_runtime.compatibility.compare import require_fit
from rlserve_runtime.compatibility.rules import Rule
from rlserve_runtime.errors import InputError


@dataclass(frozen=True)
class Episode:
    """`statistics` is what the environment says of the episode at its end."""

    total_reward: float
    length: int
    cut_short: bool
    statistics: dict[str, float]


def play(
    policy: Policy,
    env: Env,
    *,
    episodes: int | range,
    seed: int,
    deterministic: bool,
    max_steps: int,
    temperature: float | None = None,
    epsilon: float | None = None,
    watch: Callable[[int, Any, Any], None] | None = None,
) -> Iterator[Episode]:
    """Runs episodes. Episode `i` has environment seed `seed + i` and agent id `i`, so each is independent.

    Args:
        episodes: The number of episodes, or a range of episode numbers.
        watch: Called before each decision, with the episode's number, the observation and the mask.
    """
    actions = file_of(policy).manifest.actions
    for number in range(episodes) if isinstance(episodes, int) else episodes:
        agent = policy.agent(seed, id=number, deterministic=deterministic, temperature=temperature, epsilon=epsilon)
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
        yield Episode(total, length, cut_short=not done, statistics=episode_statistics(info))


def play_on_ray(policy: Policy, env_id: str, *, episodes: int, **options: Any) -> list[Episode]:
    """Like `play`, but on the connected Ray cluster. If a worker is lost, Ray runs its episodes again."""
    import ray

    stored, task = ray.put(sendable(file_of(policy))), ray.remote(_play_share)
    parts = gather([task.remote(stored, env_id, numbers, options) for numbers in shares(episodes, each_cpu=4)])
    return [episode for part in parts for episode in part]


def _play_share(content: Any, env_id: str, numbers: range, options: dict[str, Any]) -> list[Episode]:
    policy = load(content)
    with contextlib.closing(policy_env(file_of(policy).manifest, "The policy", env_id)[1]) as env:
        return list(play(policy, env, episodes=numbers, **options))


def require_playable(policy: Policy, env: Env) -> None:
    """Raises unless the policy fits the environment. A different control period, bounds or dtype is allowed."""
    file, harmless = file_of(policy), (Rule.CONTROL_PERIOD_CHANGED, Rule.ACTION_BOUNDS_WIDENED, Rule.DTYPE_CHANGED)
    findings = [each for each in against_env(env, file.manifest) if Rule[each.rule] not in harmless]
    require_fit(file.name, "the environment", findings, {})
