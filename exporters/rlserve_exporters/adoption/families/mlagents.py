"""Unity ML-Agents, model formats 2 and 3. Its declared sizes can be wrong, so they are read from the graph."""

import dataclasses

from rlserve_exporters.adoption.analyse.probe import Probe
from rlserve_exporters.adoption.families.common import observations_of
from rlserve_exporters.adoption.heads import discrete
from rlserve_exporters.adoption.original import Family
from rlserve_runtime.errors import IncompatibleModelError, InvalidModelError
from rlserve_runtime.format.processing import StateSpec
from rlserve_runtime.format.spec import ActionSpec, ObservationSpec, Spec
from rlserve_runtime.format.versions import TRAINER_VARIABLES

_FORMATS = (2, 3)
_NOT_OBSERVATIONS = ("action_masks", "recurrent_in", "epsilon", "sequence_length", "batch_size", "prev_action")
_SAC_NOTE = (
    "With deterministic=True the action is tanh(mean), which sampled actions centre on. The file's own deterministic "
    "output is the bare mean, which can leave the range that SAC was trained in."
)


def recognise(probe: Probe) -> Family | None:
    # Files from the TensorFlow trainer end every name in ":0".
    inputs = {name.removesuffix(":0"): name for name in probe.inputs}
    outputs = {name.removesuffix(":0"): name for name in probe.outputs}
    if "version_number" not in outputs:
        return None

    def number(name: str) -> int:
        return int(probe.values[outputs[name]].flat[0]) if name in outputs else 0

    if (version := number("version_number")) not in _FORMATS:
        raise IncompatibleModelError(
            f"The file is in ML-Agents' model format {version}, but rlserve knows formats 2 and 3. "
            "Export it with a release of ML-Agents that writes one of those."
        )
    actions = _actions(probe, inputs, outputs, version)
    names = [name for name in inputs if name not in _NOT_OBSERVATIONS]
    observations = observations_of([inputs[name] for name in names], names)
    if "prev_action" in inputs:
        observations = tuple(dataclasses.replace(each, name=each.name or "obs") for each in observations)
        fed_back = ObservationSpec(
            name="prev_action", source=inputs["prev_action"], feedback=actions[-1].name or "action"
        )
        observations += (fed_back,)
    state = []
    if "recurrent_in" in inputs and "recurrent_out" in outputs:
        source, halves = inputs["recurrent_in"], (2, probe.row_size(inputs["recurrent_in"]) // 2)
        state.append(StateSpec(name="memory", source=(source,), next=(outputs["recurrent_out"],), shape=halves))
    spec = Spec(
        observations=observations,
        actions=actions,
        state=tuple(state),
        constants={inputs[name]: 1.0 for name in ("sequence_length", "batch_size") if name in inputs},
        noise=(inputs["epsilon"],) if "epsilon" in inputs else (),
    )
    mean = outputs.get("deterministic_continuous_actions")
    is_squashed = mean and probe.made_by(probe.behind_views(outputs.get("continuous_actions", "")), "Tanh")
    return Family(
        title=f"Unity ML-Agents, format {version}",
        spec=spec,
        notes=(_SAC_NOTE,) if is_squashed else (),
        source={"trainer": "ml-agents", "format": version},
        trainer_version=".".join(str(number(name)) for name in TRAINER_VARIABLES),
        typical={name: (0.5, 0.25) for name in probe.inputs if len(probe.row_shape(name)) == 3},
    )


def _actions(probe: Probe, inputs: dict[str, str], outputs: dict[str, str], version: int) -> tuple[ActionSpec, ...]:
    mask = inputs.get("action_masks")
    continuous = outputs.get("continuous_actions") or (None if mask else outputs.get("action"))
    actions = {}
    if continuous:
        drawn = probe.is_random(continuous) or "epsilon" in inputs
        actions["continuous"] = ActionSpec(source=continuous, distribution=None if drawn else "deterministic")
    if version == 3 and "discrete_actions" in outputs:
        actions["discrete"] = ActionSpec(source=outputs["discrete_actions"], mask=mask)
    elif mask and (whole := outputs.get("action") or outputs.get("discrete_actions")):
        # Format 2 gives log-probabilities. Some exports leave all but the last branch out of `discrete_actions`.
        parts = discrete.pieces(probe, whole)
        branches = [part for part in parts if mask in probe.origins(part)]
        source = whole if branches == parts else probe.side_by_side("log_probabilities", branches)
        actions["discrete"] = ActionSpec(source=source, sizes=tuple(map(probe.row_size, branches)), mask=mask)
    if not actions:
        raise InvalidModelError(f"The file is from ML-Agents, but has no action among {', '.join(probe.outputs)}.")
    return tuple(dataclasses.replace(each, name=name if len(actions) > 1 else None) for name, each in actions.items())
