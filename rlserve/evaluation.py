"""Plays episodes of an environment through the runtime, as an application would."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from rlserve.environments import Env
from rlserve.environments.masks import read_masks
from rlserve.environments.spaces import describe_actions, describe_observations
from rlserve_runtime.errors import IncompatibleModelError
from rlserve_runtime.manifest import Entry, Manifest
from rlserve_runtime.policy import Policy


@dataclass(frozen=True)
class Episode:
    total_reward: float
    length: int
    cut_short: bool


def play(
    policy: Policy,
    manifest: Manifest,
    env: Env,
    *,
    episodes: int,
    seed: int,
    deterministic: bool,
    max_steps: int,
    watch: Callable[[int], None] | None = None,
) -> Iterator[Episode]:
    """Episode `i` has the environment seed `seed + i` and the agent id `i`, so it depends on no other.

    Args:
        watch: Called with the episode's number after its reset and after each of its steps.
    """
    _require_fit(manifest, env)
    for number in range(episodes):
        agent = policy.agent(seed, id=number, deterministic=deterministic)
        obs, info = env.reset(seed=seed + number)
        total, length, done = 0.0, 0, False
        while not done and length < max_steps:
            if watch:
                watch(number)
            decision = agent.act(obs, read_masks(env, info, manifest.actions) or None)
            obs, reward, terminated, truncated, info = env.step(decision.action)
            total, length, done = total + float(reward), length + 1, bool(terminated or truncated)
        yield Episode(total, length, cut_short=not done)


def _require_fit(manifest: Manifest, env: Env) -> None:
    def outline(entries: tuple[Entry, ...]) -> set[tuple[object, ...]]:
        return {(entry.path, entry.shape, entry.sizes, entry.start) for entry in entries}

    for role, ours, theirs, space in (
        (
            "observation",
            manifest.observations,
            describe_observations(env.observation_space),
            env.observation_space,
        ),
        ("action", manifest.actions, describe_actions(env.action_space), env.action_space),
    ):
        if outline(ours) != outline(theirs):
            raise IncompatibleModelError(
                f"The policy does not fit the environment's {role} space, {space}. "
                "See what it takes with `rlserve inspect`, or choose another --env."
            )
