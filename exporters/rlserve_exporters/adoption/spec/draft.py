"""Writes a draft spec, with what the graph shows filled in and a TODO comment for the rest."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

from rlserve_exporters.adoption.analyse import input_roles
from rlserve_exporters.adoption.analyse.probe import Probe
from rlserve_exporters.adoption.heads import discrete
from rlserve_exporters.adoption.heads.recovery import recover
from rlserve_exporters.adoption.heads.units import reach
from rlserve_exporters.adoption.original import Family
from rlserve_runtime.errors import InputError
from rlserve_runtime.format.spec import ActionSpec, ObservationSpec, Spec
from rlserve_runtime.support import schema

# The names that trainers give their weights, and what their exports usually hold. Used only for hints in the draft.
_HINTS = {
    r"a2c_network\.": "rl_games: logits if discrete, unclipped means if not",
    r"\blatent_pi\.\d|\bactor\.mu\.0\.": "Stable-Baselines3's SAC or TD3",
    r"action_net\.|mlp_extractor\.": "Stable-Baselines3's PPO or A2C: logits if discrete, unclipped means if not",
    r"_hidden_layers|_model\.0": "RLlib: logits if discrete, or else the means and then the log-stddevs",
}
_OTHER_ROLES = (
    "# Each input is listed as an observation. Change any that has another role:",
    '#   state:               a [[state]] entry instead, with name, source and next = "<its output>"',
    '#   the previous action: add feedback = "<that action\'s name>"',
    '#   a mask:              mask = "<input>" in its action instead',
    '#   normal noise:        noise = "<input>" at the top instead',
    "#   a setting:           an entry in constants instead",
)


class SpecNeeded(InputError):
    """The graph alone does not say what it means. `draft` is a spec to complete."""

    def __init__(self, name: str, family: Family, draft: str) -> None:
        cause = "does not say what its output means" if family.title else "is from no tool that rlserve recognises"
        self.reason = f"{name} {cause}, so it needs a spec."
        self.draft = draft
        super().__init__(f"{self.reason} Answer each TODO in this one, and pass it as spec:\n\n{draft}")


def draft_spec(probe: Probe, family: Family, notes: Sequence[str] = ()) -> str:
    lines = ["# A spec for `rlserve adopt --spec`. Answer each TODO by uncommenting or editing the lines under it."]
    if not family.needs_spec:
        lines = [f"# Recognised as {family.title}. This spec is optional: keep only what you change."]
    spec = family.spec
    lines += [*_hints(probe, family), *(f"# {_toml(note)[1:-1]}" for note in (*notes, *family.notes)), ""]
    period = f"control_period = {spec.control_period}" if spec.control_period else "# control_period = 0.02"
    lines.append(f"{period}   # Seconds between decisions.")
    lines += _keys({key: value for key in ("constants", "noise", "extras") if (value := getattr(spec, key))})
    actions = spec.actions or [ActionSpec(source=name) for name in _possible_actions(probe, spec)]
    several = len(actions) > 1 and not spec.actions
    if several:
        lines += ["# To offer an output that is not an action, such as a value estimate:", '# extras = ["value"]']
        lines += [f"# extra_sources = {_toml({'value': actions[-1].source})}"]
    observations = spec.observations or _unexplained_inputs(probe, spec)
    if len(observations) > 1 and not spec.observations:
        lines += ["", *_OTHER_ROLES]
    for observation in observations:
        lines += ["", *_observation(probe, observation, family)]
    if spec.history:
        lines += ["", "[history]", *_keys(schema.plain(spec.history))]
    for state in spec.state:
        lines += ["", "[[state]]", *_keys(schema.plain(state))]
    for action in actions:
        lines += ["", *(_table("actions", action) if spec.actions else _action(probe, action.source or "", several))]
    return "\n".join(lines) + "\n"


def _hints(probe: Probe, family: Family) -> Iterator[str]:
    names = " ".join(probe.weight_names)
    hint = next((hint for pattern, hint in _HINTS.items() if re.search(pattern, names)), None)
    if hint and family.needs_spec:
        yield f"# Its weights are named like those of {hint}."
    for key, value in family.spec.metadata.items():
        yield f"# The file's {_toml(key)} is {_toml(value)}"[:400]


def _possible_actions(probe: Probe, spec: Spec) -> list[str]:
    state = {key for each in spec.state for key in each.next}
    return [name for name in input_roles.working_outputs(probe) if name not in state]


def _unexplained_inputs(probe: Probe, spec: Spec) -> list[ObservationSpec]:
    state = {key for each in spec.state for key in each.source}
    names = [name for name in probe.inputs if name not in state]
    return [ObservationSpec(name=name if len(names) > 1 else None, source=name) for name in names]


def _observation(probe: Probe, entry: ObservationSpec, family: Family) -> Iterator[str]:
    source = entry.source or ""
    if entry.name and family.needs_spec:
        yield from _other_roles(probe, source, family.spec)
    yield from _table("observations", entry)
    if entry.signal or entry.is_internal:
        return
    if entry.shape is None and sum(each.source == source for each in family.spec.observations) > 1:
        yield "# TODO: give this term's shape, for one frame."
    elif entry.shape is None:
        yield f"shape = {_toml(probe.row_shape(source))}"
    if entry.sizes is None and (sizes := input_roles.table_sizes(probe, source)):
        yield f"sizes = {_toml(sizes)}   # Traced from the table that it indexes."
    elif input_roles.normaliser(probe, source):
        yield "# The graph normalises this input itself."
    elif not entry.name:
        yield "# If training normalised it outside the network, add its mean, stddev and clip."


def _other_roles(probe: Probe, source: str, spec: Spec) -> Iterator[str]:
    """Yields a TODO if an output depends on this input and has its size: it may be state or the previous action."""
    alike = [name for name in _possible_actions(probe, spec) if probe.row_size(name) == probe.row_size(source)]
    if alike := [name for name in alike if source in probe.origins(name)]:
        yield f"# TODO: is this an observation? It has the size of the output {' and '.join(map(_toml, alike))}."


def _action(probe: Probe, source: str, several: bool) -> Iterator[str]:
    if several:
        yield "# TODO: remove this entry if the output is not an action."
    yield from _table("actions", ActionSpec(name=source if several else None, source=source))
    if recovered := recover(probe, ActionSpec(source=source)):
        found = recovered.spec
        yield f"sizes = {_toml(found.sizes)}" if found.sizes else f"distribution = {_toml(found.distribution)}"
        yield "# Traced from the graph, which makes the choice itself."
        yield from _chunk(probe, source) if found.distribution == "implicit" else ()
        return
    width, parts = probe.row_size(source), discrete.pieces(probe, source)
    if all(probe.made_by(part, "Softmax", "LogSoftmax") for part in parts):
        yield f"sizes = {_toml([probe.row_size(part) for part in parts])}"
        yield "# Traced from the graph, which ends in a softmax."
        return
    if bounds := reach(probe, source):
        yield f"# The graph keeps this output within [{bounds.low.min():g}, {bounds.high.max():g}]."
    yield f"# TODO: say what this output of size {width} holds, with one of these:"
    yield f"# sizes = [{width}]   # Logits or Q-values. For several branches, list each one's size."
    yield '# distribution = "deterministic"   # The action itself, or a Gaussian\'s mean.'
    if len(probe.origins(source)) > 1:
        yield '# distribution = "implicit"   # A diffusion or flow policy\'s sample. Name its noise input at the top.'
    if stddev := _unused_stddev(probe, source):
        squashed = probe.made_by(probe.behind_views(source), "Tanh")
        yield f'# distribution = "{"tanh_gaussian" if squashed else "gaussian"}"   # With the next line:'
        yield f"# stddev = {_toml(stddev)}   # The graph computes this, and then does not use it."
    elif width % 2 == 0:
        yield '# distribution = "gaussian"   # Half are means, and the rest log-stddevs. With the next line:'
        yield f"# log_stddev = {_toml(source)}"
    yield "# A continuous action may also have clip, scale, offset, low and high, applied in that order."
    yield from _chunk(probe, source)


def _chunk(probe: Probe, source: str) -> Iterator[str]:
    if len(shape := [size for size in probe.row_shape(source) if size > 1]) > 1:
        yield f"# TODO: if this output of shape {_toml(shape)} is several steps, uncomment the next line."
        yield f"# chunk = {shape[0]}"


def _unused_stddev(probe: Probe, source: str) -> str | None:
    used = {name for node in probe.upstream([source]) for name in node.output}
    spreads = (node.output[0] for node in probe.model.graph.node if node.op_type in ("Exp", "Softplus"))
    fitting = (name for name in spreads if name not in used and probe.row_size(name) == probe.row_size(source))
    return next(fitting, None)


def _table(role: str, entry: Any) -> list[str]:
    keys = schema.plain(entry)
    for key, unbounded in (("low", -math.inf), ("high", math.inf)):  # TOML has no null.
        keys |= {key: [unbounded if each is None else each for each in keys[key]]} if key in keys else {}
    return [f"[[{role}]]", *_keys(keys)]


def _keys(values: dict[str, Any]) -> list[str]:
    return [f"{key} = {_toml(value)}" for key, value in values.items()]


def _toml(value: Any) -> str:
    """Formats a value as TOML on one line of printable ASCII, so that any name in the file is safe to print."""
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{_toml(key)} = {_toml(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_toml, value))}]"
    if isinstance(value, float):
        return str(value)
    text = json.dumps(value, ensure_ascii=False).replace("##[", r"##\u005b")
    return "".join(each if " " <= each <= "~" else f"\\U{ord(each):08x}" for each in text)
