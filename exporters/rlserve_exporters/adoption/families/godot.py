"""Godot RL Agents. Its plug-in never samples: it takes the arg max, or the mean clamped to [-1, 1]."""

import dataclasses
import functools

from rlserve_exporters.adoption.analyse import input_roles
from rlserve_exporters.adoption.analyse.probe import Probe
from rlserve_exporters.adoption.original import Family
from rlserve_runtime.format.spec import ActionSpec, Spec


def recognise(probe: Probe) -> Family | None:
    if (set(probe.inputs), set(probe.outputs)) != ({"obs", "state_ins"}, {"output", "state_outs"}):
        return None
    if input_roles.idle_inputs(probe) != ["state_ins"]:
        return None
    # Godot took this signature from RLlib, so a file that RLlib wrote may be meant for either.
    is_rllib = any("_model.0." in name for name in probe.weight_names)
    return Family(
        title="RLlib or Godot RL Agents" if is_rllib else "Godot RL Agents",
        spec=Spec(constants={"state_ins": 0.0}),
        lacks_actions=True,
        finish=functools.partial(_finish, is_rllib),
    )


def _finish(is_rllib: bool, spec: Spec) -> tuple[Spec, list[str]]:
    notes = []
    if is_rllib and all(each.sizes for each in spec.actions):
        if spec.defaults.temperature is None:
            notes.append(
                "It samples, as RLlib does. For Godot's arg max, put defaults = { temperature = 0 } in the spec."
            )
        return spec, notes
    if spec.defaults.temperature is None:
        spec = dataclasses.replace(spec, defaults=dataclasses.replace(spec.defaults, temperature=0.0))
        notes.append("Like Godot's plug-in, it does not explore unless it is given a temperature.")
    actions = tuple(map(_clamped, spec.actions))
    if actions != spec.actions:
        notes.append("Continuous actions are clamped to [-1, 1], as in Godot's plug-in.")
    return dataclasses.replace(spec, actions=actions), notes


def _clamped(action: ActionSpec) -> ActionSpec:
    has_own_range = action.low or action.high or action.clip or action.scale or action.offset
    return action if action.sizes or has_own_range else dataclasses.replace(action, low=(-1.0,), high=(1.0,))
