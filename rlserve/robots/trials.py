"""Runs a policy on a simulated robot, and measures how it walks."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from rlserve.robots.simulation import Simulation
from rlserve_runtime.acting.batch import leaves
from rlserve_runtime.acting.policy import Policy, file_of
from rlserve_runtime.format.nesting import layout_of, pack
from rlserve_runtime.support.arrays import Array

Command = tuple[float, ...]
Act = Callable[[list[Array]], Sequence[Array]]
"""From the manifest's observations to its actions."""

COMMANDS: tuple[Command, ...] = ((0.5, 0.0, 0.0), (0.0, 0.0, 0.0), (-0.3, 0.0, 0.0), (0.0, 0.3, 0.0), (0.3, 0.0, 0.2))
_PUSH_INTERVAL = 2.0


@dataclass(frozen=True)
class Trial:
    """What was measured until the end, or until the fall.

    Attributes:
        push: The speed that each push added, in m/s, or 0.
        distance: From the start to the end in a straight line, in metres.
        tracking_error, turn_error: The mean gap between the base's velocity and the command, in m/s and rad/s.
        saturation: The share of physics steps in which some torque was at its limit.
        most_saturated: The joint whose torque was at its limit most often.
    """

    command: Command
    push: float
    distance: float
    fell_at: float | None
    tracking_error: float
    turn_error: float
    saturation: float
    most_saturated: str | None


def run_trials(
    simulation: Simulation,
    policy: Policy,
    commands: Sequence[Command] = COMMANDS,
    seconds: float = 10.0,
    push: float = 0.5,
    seed: int = 0,
    watch: Callable[[], None] | None = None,
) -> Iterator[Trial]:
    """Runs each command undisturbed, and then each with pushes. `watch` is called at each step of the first trial."""
    for strength in dict.fromkeys((0.0, push)):
        for number, command in enumerate(commands):
            rng = np.random.default_rng([seed, number])
            yield walk(simulation, _acting(policy), command, seconds, strength, rng, watch)
            watch = None


def walk(
    simulation: Simulation,
    act: Act,
    command: Command,
    seconds: float,
    push: float = 0.0,
    rng: np.random.Generator | None = None,
    watch: Callable[[], None] | None = None,
) -> Trial:
    """`rng` draws the direction of each push."""
    simulation.reset()
    simulation.command = np.array(command, float)
    start, errors, fell_at = simulation.position, [], None
    end, interval = start, max(1, round(_PUSH_INTERVAL / simulation.period))
    for step in range(max(1, round(seconds / simulation.period))):
        if watch:
            watch()
        if rng and push and step and step % interval == 0:
            angle = rng.uniform(0, 2 * math.pi)
            simulation.push(push * np.array([math.cos(angle), math.sin(angle)]))
        simulation.advance(act(simulation.readings()))
        errors.append(simulation.velocity - command)
        if simulation.has_fallen:
            fell_at = round((step + 1) * simulation.period, 6)
            break
        end = simulation.position
    gaps = np.array(errors)
    return Trial(
        command=command,
        push=push,
        distance=math.dist(start, end),
        fell_at=fell_at,
        tracking_error=float(np.hypot(gaps[:, 0], gaps[:, 1]).mean()),
        turn_error=float(np.abs(gaps[:, 2]).mean()),
        saturation=simulation.any_saturated / simulation.steps,
        most_saturated=simulation.joints[simulation.saturated.argmax()] if simulation.any_saturated else None,
    )


def _acting(policy: Policy) -> Act:
    manifest, agent = file_of(policy).manifest, policy.agent(0, deterministic=True)
    given, taken = layout_of(manifest.observations), layout_of(manifest.actions)
    return lambda readings: leaves(taken, agent.act(pack(given, readings)).action, "action")
