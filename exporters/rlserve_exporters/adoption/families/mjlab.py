"""mjlab: an rsl_rl export, with the robot's joints described in its metadata."""

import dataclasses
import math
import re
from typing import Any

from rlserve_exporters.adoption.families.rsl_rl import actor_spec
from rlserve_exporters.adoption.original import Family
from rlserve_exporters.adoption.probe import Probe
from rlserve_runtime.errors import InvalidModelError

_NUMBERS = ("joint_stiffness", "joint_damping", "default_joint_pos", "action_scale")
_NAMES = ("joint_names", "observation_names", "command_names", "body_names", "anchor_body_name")


def recognise(probe: Probe) -> Family | None:
    texts = {entry.key: entry.value for entry in probe.model.metadata_props}
    if not (texts.keys() >= {"joint_names", "default_joint_pos", "action_scale"} and "actions" in probe.outputs):
        return None
    facts: dict[str, Any] = {key: [each.strip() for each in texts[key].split(",")] for key in _NAMES if texts.get(key)}
    facts |= {key: _numbers(key, texts[key]) for key in _NUMBERS if texts.get(key)}
    spec, count = actor_spec(probe), probe.row_size("actions")
    joints, offset, scale = (facts.get(key, ()) for key in ("joint_names", "default_joint_pos", "action_scale"))
    action = spec.actions[0]
    if len(joints) == len(offset) == count and len(scale) in (1, count):
        action = dataclasses.replace(action, labels=tuple(joints), scale=tuple(scale), offset=tuple(offset))
        note = (
            "The action is now joint targets: default_joint_pos + action_scale * the network's output. An `actions` "
            "term of the observation wants that output unscaled: declare it with feedback in a spec, or read the "
            "extra params__action."
        )
    else:
        note = (
            f"The file names {len(joints)} joints for {count} actions, so the action is left unscaled and "
            "unlabelled. Give labels, scale and offset in a spec."
        )
    state = {key for each in spec.state for key in each.next}
    extras = [name for name in probe.outputs if name not in {"actions", *state} and re.fullmatch("[a-z0-9_]+", name)]
    # A motion-tracking policy looks up its reference motion by frame number.
    observations = [
        dataclasses.replace(each, low=(0.0,)) if each.source == "time_step" else each for each in spec.observations
    ]
    spec = dataclasses.replace(
        spec, observations=tuple(observations), actions=(action,), extras=tuple(extras), metadata=facts
    )
    return Family(title="mjlab", spec=spec, source={"trainer": "mjlab"}, notes=(note,), typical={"time_step": (50, 30)})


def _numbers(key: str, text: str) -> list[float]:
    try:
        numbers = [float(each) for each in text.split(",")]
    except ValueError:
        numbers = [math.nan]
    if not all(map(math.isfinite, numbers)):
        raise InvalidModelError(f"The file's metadata {key} is {text[:60]!r}, not a list of numbers. Export it again.")
    return numbers
