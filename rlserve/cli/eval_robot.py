"""`rlserve eval --robot`."""

import contextlib
import dataclasses
import functools
import math
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rlserve.cli.output import print_json, table
from rlserve_runtime.acting.policy import file_of, load
from rlserve_runtime.errors import InputError
from rlserve_runtime.format.manifest import Manifest
from rlserve_runtime.support.extras import require_extra

_VIDEO_FPS = 25
_HEADER = ("COMMAND", "PUSHES", "DISTANCE", "FELL AT", "SPEED ERROR", "TURN ERROR", "SATURATED")


def walk(
    path: Path,
    robot: Path,
    typed: Sequence[str],
    *,
    seconds: float,
    push: float,
    seed: int,
    video: Path | None,
    as_json: bool,
) -> None:
    if not (0 < seconds < math.inf and 0 <= push < math.inf):
        raise InputError("--seconds must be above 0, and --push at least 0. Both must be finite.")
    commands = [_command(text) for text in typed]
    require_extra("mujoco", "rlserve eval --robot")
    from rlserve.evaluation.gif import Gif
    from rlserve.robots.camera import filming
    from rlserve.robots.simulation import Simulation
    from rlserve.robots.trials import COMMANDS, run_trials

    policy = load(path)
    simulation = Simulation(robot, file_of(policy).manifest)
    _warn_of_clipping(file_of(policy).manifest, commands)
    gif = Gif(video, 1 / simulation.period, _VIDEO_FPS) if video else None
    with contextlib.ExitStack() as stack:
        watch = functools.partial(gif.step, stack.enter_context(filming(simulation))) if gif else None
        trials = list(run_trials(simulation, policy, commands or COMMANDS, seconds, push, seed, watch))
    if gif:
        gif.save()

    results = [dataclasses.asdict(trial) for trial in trials]
    falls = sum(trial.fell_at is not None for trial in trials)
    if as_json:
        print_json(
            {"robot": str(robot), "seconds": seconds, "seed": seed, **results[0], "falls": falls, "trials": results}
        )
        return
    print(table([_HEADER, *map(_row, results)], "<<>>>><"))
    if simulation.locked:
        print(f"The policy does not drive {len(simulation.locked)} of the robot's joints, which were locked.")
    print(f"Falls: {falls} of {len(trials)}, in trials of {seconds:g} s.")


def _command(text: str) -> tuple[float, ...]:
    try:
        command = tuple(map(float, re.split(r"\s*,\s*|\s+", text.strip("[]() ").replace("\u2212", "-"))))
    except ValueError:
        command = ()
    if len(command) != 3 or not all(map(math.isfinite, command)):
        raise InputError(f"--command is {text!r}, but must be three numbers, such as 0.5,0,0: forward, left and turn.")
    return command


def _warn_of_clipping(manifest: Manifest, commands: Sequence[tuple[float, ...]]) -> None:
    for entry in (each for each in manifest.observations if each.signal == "command" and each.outside == "clip"):
        for command in commands:
            ends = zip(command, entry.low or [None] * 3, entry.high or [None] * 3, strict=True)
            clipped = [min(max(x, x if low is None else low), x if high is None else high) for x, low, high in ends]
            if clipped != list(command):
                warnings.warn(f"The policy clips the command {_shown(command)} to {_shown(clipped)}.", stacklevel=1)


def _shown(command: Sequence[float]) -> str:
    return ",".join(f"{each:g}" for each in command)


def _row(trial: dict[str, Any]) -> list[str]:
    return [
        _shown(trial["command"]),
        f"{trial['push']:g} m/s" if trial["push"] else "none",
        f"{trial['distance']:.2f} m",
        "-" if trial["fell_at"] is None else f"{trial['fell_at']:.2f} s",
        f"{trial['tracking_error']:.2f} m/s",
        f"{trial['turn_error']:.2f} rad/s",
        f"{trial['saturation']:.2%}, most in {trial['most_saturated']}" if trial["most_saturated"] else "never",
    ]
