"""mjlab: an rsl_rl export, with the robot's joints and the observation's terms described in its metadata."""

import dataclasses
import functools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from rlserve_exporters.adoption.analyse.probe import Probe
from rlserve_exporters.adoption.configs.config import Config
from rlserve_exporters.adoption.configs.terms import KINDS, Kind, Term, config_of, joint_action
from rlserve_exporters.adoption.families.rsl_rl import actor_spec
from rlserve_exporters.adoption.original import Family
from rlserve_exporters.adoption.robot import Robot
from rlserve_runtime.errors import InputError, InvalidModelError
from rlserve_runtime.format.processing import HistorySpec
from rlserve_runtime.format.spec import ObservationSpec, Spec

_NUMBERS = ("joint_stiffness", "joint_damping", "default_joint_pos", "action_scale")
_NAMES = ("joint_names", "observation_names", "command_names", "body_names", "anchor_body_name")
_SCALE, _CLIP, _FLAT = (f"observation_terms_{key}" for key in ("scale", "clip", "flatten_history_dim"))
_HISTORIES = ("observation_terms_history_length", "observation_history_lengths")  # The second is BeyondMimic's.
# For each kind of processing, the keys with which a user's own spec entries can provide it.
_KINDS = {"scale": ("scale", "stddev"), "clip": ("outside", "clip"), "history": ("history",)}
_TERMS: dict[str, Kind] = KINDS | {"actions": "last_action"}
_PERIOD = 0.02


def recognise(probe: Probe) -> Family | None:
    texts = {entry.key: entry.value for entry in probe.model.metadata_props}
    if not (texts.keys() >= {"joint_names", "default_joint_pos", "action_scale"} and "actions" in probe.outputs):
        return None
    facts: dict[str, Any] = {key: [each.strip() for each in texts[key].split(",")] for key in _NAMES if texts.get(key)}
    facts |= {key: _numbers(key, texts[key], ",") for key in _NUMBERS if texts.get(key)}
    spec, count = actor_spec(probe), probe.row_size("actions")
    joints, offset, scale = (facts.get(key, ()) for key in ("joint_names", "default_joint_pos", "action_scale"))
    gains = {key: tuple(facts.get(f"joint_{key}", ())) for key in ("stiffness", "damping")}
    keys: dict[str, Any] = {key: values for key, values in gains.items() if len(values) == count}
    if len(joints) == len(offset) == count and len(scale) in (1, count):
        keys |= {"labels": tuple(joints), "scale": tuple(scale), "offset": tuple(offset)}
    state = {key for each in spec.state for key in each.next}
    extras = [name for name in probe.outputs if name not in {"actions", *state} and re.fullmatch("[a-z0-9_]+", name)]
    names, terms = tuple(facts.get("observation_names", ())), _processed_terms(probe, texts, facts)
    observations: list[ObservationSpec] = []
    for each in spec.observations:
        # A motion-tracking policy looks up its reference motion by frame number.
        whole = dataclasses.replace(each, low=(0.0,)) if each.source == "time_step" else each
        observations += terms if terms and each.source == "obs" else [whole]
    history = HistorySpec(layout="by_frame" if terms and _is_stacked(texts, len(names)) else "by_entry", start="repeat")
    spec = dataclasses.replace(
        spec,
        observations=tuple(observations),
        actions=(dataclasses.replace(spec.actions[0], **keys),),
        history=history if any(each.history for each in terms) else None,
        terms=None if terms else names or None,
        extras=tuple(extras),
        metadata=facts,
    )
    return Family(
        title="mjlab",
        spec=spec,
        source={"trainer": "mjlab"},
        typical={"time_step": (50, 30)},
        as_config=functools.partial(_config, texts, facts, count),
        finish=functools.partial(_finish, terms, len(joints), count),
    )


def _stated_terms(
    texts: Mapping[str, str], facts: Mapping[str, Any]
) -> list[tuple[str, list[float], list[float], int]]:
    """Returns each term's name, scale, clip and number of frames."""
    names = facts.get("observation_names", [])
    key = next((key for key in _HISTORIES if texts.get(key)), _HISTORIES[0])
    scales, clips, histories = (
        _by_term(texts, *each)
        for each in ((_SCALE, len(names), "1"), (_CLIP, len(names), "-inf;inf"), (key, len(names), "1"))
    )
    return list(zip(names, scales, clips, (int(history) for history, *_ in histories), strict=True))


def _config(texts: Mapping[str, str], facts: Mapping[str, Any], count: int, robot: Robot) -> Config:
    """Reads the metadata as a config, in which the terms have the names that mjlab's own tasks give them."""
    joints, pose = tuple(facts["joint_names"]), tuple(facts["default_joint_pos"])
    driven = joints if len(joints) == count else tuple(joint for joint in joints if joint in robot.driven)
    if len(driven) != count or len(pose) != len(joints) or "observation_names" not in facts:
        raise InputError(
            f"The file's metadata has {len(joints)} joints, {len(pose)} default positions and "
            f"{len(facts.get('observation_names', ()))} terms, for {count} actions. "
            "Pass a --config, or leave out --robot."
        )
    kinds: dict[str, Kind] = _TERMS | {"command": "command"} if facts.get("command_names") == ["twist"] else _TERMS
    terms = [
        Term(
            name=name,
            kind=kinds.get(name),
            joints=joints if name in ("joint_pos", "joint_vel") else None,
            offset=pose if name == "joint_pos" else None,
            clip=[(clip[0], clip[-1])],
            scale=tuple(scale),
            history=history,
        )
        for name, scale, clip, history in _stated_terms(texts, facts)
    ]
    gains = [tuple(facts[key]) if key in facts else None for key in ("joint_stiffness", "joint_damping")]
    rest = tuple(pose[joints.index(joint)] for joint in driven)
    action = joint_action("JointPositionAction", driven, tuple(facts["action_scale"]), rest, gains)
    notes = [
        f"The file does not give its rate. It is taken to be mjlab's {_PERIOD} s. "
        "For another, set control_period in a spec.",
        "The file does not say whether actions were clipped. They are taken to be unclipped, around the default pose.",
    ]
    return config_of("mjlab", "mjlab", terms, [action], _PERIOD, notes, _is_stacked(texts, len(terms)))


def _is_stacked(texts: Mapping[str, str], count: int) -> bool:
    return not any(flag for (flag, *_) in _by_term(texts, _FLAT, count, "1"))


def _processed_terms(probe: Probe, texts: Mapping[str, str], facts: Mapping[str, Any]) -> list[ObservationSpec]:
    """Returns one observation per term, if any is clipped, scaled or has a history (mjlab applies that order)."""
    joints = len(facts.get("joint_names", ()))
    sizes = {"base_lin_vel": 3, "base_ang_vel": 3, "projected_gravity": 3, "joint_pos": joints, "joint_vel": joints}
    sizes["actions"] = probe.row_size("actions")
    terms = []
    for name, scale, clip, history in _stated_terms(texts, facts):
        size, is_clipped = len(scale) if len(scale) > 1 else sizes.get(name), any(map(math.isfinite, clip))
        terms.append(
            ObservationSpec(
                name=name,
                source="obs",
                shape=(size,) if size else None,
                feedback="action" if name == "actions" else None,
                outside="clip" if is_clipped else None,
                low=(clip[0],) if is_clipped else None,
                high=(clip[-1],) if is_clipped else None,
                scale=tuple(scale) if set(scale) != {1.0} else None,
                history=history if history > 1 else None,
            )
        )
    if not any(each.outside or each.scale or each.history for each in terms):
        return []
    if "obs" not in probe.inputs:
        raise InvalidModelError("The file's metadata describes the terms of `obs`, but it has no input of that name.")
    return _with_last_size(terms, probe.row_size("obs"))


def _with_last_size(terms: list[ObservationSpec], total: int) -> list[ObservationSpec]:
    """If exactly one term's size is unknown, computes it from the total. The file itself gives no sizes."""
    unknown = [each for each in terms if each.shape is None]
    left = total - sum(each.shape[0] * (each.history or 1) for each in terms if each.shape)
    if len(unknown) != 1 or left <= 0 or left % (unknown[0].history or 1):
        return terms
    return [each if each.shape else dataclasses.replace(each, shape=(left // (each.history or 1),)) for each in terms]


def _finish(terms: Sequence[ObservationSpec], joints: int, count: int, spec: Spec) -> tuple[Spec, list[str]]:
    for kind, keys in _KINDS.items():
        stated = [each.name for each in terms if getattr(each, keys[0])]
        if stated and not any(getattr(each, key) for each in spec.observations for key in keys):
            raise InputError(
                f"The file states a {kind} for the terms {stated}, which the spec's own observations leave out. "
                f"Name its entries after the file's terms, {[each.name for each in terms]}, as --print-spec does."
            )
    if not (spec.actions[0].scale or spec.actions[0].offset):
        raise InputError(
            f"The file names {joints} joints for {count} actions, so its action_scale and default_joint_pos cannot be "
            "matched to them. Give the action's scale and offset in a spec."
        )
    name = spec.actions[0].name or "action"
    observations = tuple(
        dataclasses.replace(x, feedback=name) if x.feedback == "action" else x for x in spec.observations
    )
    note = "The action is now joint targets: default_joint_pos + action_scale * the network's output."
    if not any(each.feedback for each in observations):
        note += (
            " An `actions` term of the observation wants that output unscaled: declare it with feedback in a spec, "
            "or read the extra params__action."
        )
    return dataclasses.replace(spec, observations=observations), [note]


def _by_term(texts: Mapping[str, str], key: str, count: int, default: str) -> list[list[float]]:
    """Parses a metadata value in which commas separate the terms, and semicolons separate each term's values."""
    parts = texts[key].split(",") if texts.get(key) else [default] * count
    if len(parts) != count:
        raise InvalidModelError(f"The file's metadata {key} has {len(parts)} terms, but observation_names has {count}.")
    return [_numbers(key, part, ";") for part in parts]


def _numbers(key: str, text: str, separator: str) -> list[float]:
    try:
        numbers = [float(each) for each in text.replace("True", "1").replace("False", "0").split(separator)]
    except ValueError:
        numbers = [math.nan]
    if any(math.isnan(each) or (math.isinf(each) and key != _CLIP) for each in numbers):
        raise InvalidModelError(f"The file's metadata {key} is {text[:60]!r}, not a list of numbers. Export it again.")
    return numbers
