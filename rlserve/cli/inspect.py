import json
from collections.abc import Iterator, Sequence
from typing import Annotated

import typer

from rlserve.cli.arguments import (
    AsJson,
    PolicyPath,
)
from rlserve.cli.inspect_network import network_tables
from rlserve.cli.output import file_size, print_json, printable, table
from rlserve_runtime.compiler import UnsupportedError
from rlserve_runtime.engines.select import open_native
from rlserve_runtime.format.manifest import ACTION, MASK, NEXT_STATE, OBSERVATION, PARAMS, PROBS, STATE, Entry, Manifest
from rlserve_runtime.format.policy_file import PolicyFile, read_policy_file
from rlserve_runtime.format.versions import UNKNOWN_TRAINER_VERSION
from rlserve_runtime.support import schema
from rlserve_runtime.support.messages import brief

_CONTRACT_KEYS = (
    "formats", "control_period", "observations", "terms", "history", "actions", "wrappers", "extras", "defaults",
)  # fmt: skip
_PROCESSING = (
    "outside", "chunk", "execute", "ensemble", "offset", "scale", "mean", "stddev", "clip", "history", "delay",
    "relative_to", "smoothing", "max_step", "stiffness", "damping",
)  # fmt: skip
_SHOWN = 16  # Elements of one entry that get a line each.
_PARAMETERS = {
    None: "logits or Q-values",
    "deterministic": "the network's output",
    "implicit": "the network's output, for this step's noise",
    "beta": "alpha, then beta",
}


def command(
    path: PolicyPath,
    as_json: AsJson = False,
    contract: Annotated[bool, typer.Option("--contract", help="Print a contract to commit, as JSON.")] = False,
) -> None:
    """Show a policy's inputs, outputs, versions, size and engine.

    \b
    Example:
      rlserve inspect cartpole.onnx
      rlserve inspect cartpole.onnx --contract > contract.json
    """
    file = read_policy_file(path)
    if contract:
        from rlserve_runtime.compatibility.compare import contract_of

        stated = schema.plain(contract_of(file.manifest))
        print_json({key: stated[key] for key in _CONTRACT_KEYS if key in stated})
        return
    if as_json:
        print_json(file.document)
        return
    header = ("", "TENSOR", "TYPE", "MEANING")
    print(printable(str(path)), table(list(_summary(file))), sep="\n", end="\n\n")
    print(table([header, *_inputs(file.manifest), *_outputs(file.manifest)]))
    for rows in network_tables(file.manifest):
        print(f"\n{table(rows)}")


def _summary(file: PolicyFile) -> Iterator[tuple[str, str]]:
    manifest = file.manifest
    source = {key: value for key, value in manifest.source.items() if key not in ("trainer", "training_sample")}
    kind = "ONNX" if isinstance(file.content, bytes) else "SavedModel"
    yield "  policy", manifest.id
    yield "  file", f"{kind}, {file_size(file.size)}, model format {manifest.model_format_version}"
    yield "  engine", _engine(file)
    if isinstance(file.content, bytes):
        yield "  on cuda", _cuda_engine(file.content, manifest)
    version = "" if manifest.trainer_version == UNKNOWN_TRAINER_VERSION else f" {manifest.trainer_version}"
    yield "  trainer", f"{manifest.source.get('trainer', 'unknown')}{version}"
    if source:
        yield "  source", ", ".join(f"{key} {value}" for key, value in source.items())
    if manifest.control_period:
        yield "  period", f"{manifest.control_period:g} s ({1 / manifest.control_period:.4g} Hz)"
    for key in ("terms", "wrappers"):
        if getattr(manifest, key):
            yield f"  {key}", ", ".join(getattr(manifest, key))
    if manifest.metadata:
        yield "  metadata", json.dumps(manifest.metadata, ensure_ascii=False)


def _engine(file: PolicyFile) -> str:
    """Returns the engine that `engine="auto"` chooses on this machine's CPU, with the reason."""
    if not isinstance(file.content, bytes):
        return "tensorflow, because it is a SavedModel"
    try:
        open_native(file, 1, verify=True, has_fallback=True)
    except UnsupportedError as reason:
        return f"onnxruntime, not native, because {reason}"
    from rlserve_runtime.engines.native._core import instruction_sets

    return f"native ({instruction_sets()[0]}), which can run the whole graph"


def _cuda_engine(data: bytes, manifest: Manifest) -> str:
    """Returns the engine that `engine="auto"` would choose on a CUDA device. It needs no GPU."""
    from rlserve_runtime.compiler.targets.cuda import launches_for

    try:
        count = launches_for(data, manifest)
    except UnsupportedError as reason:
        return f"onnxruntime, not fused, because {reason}"
    return f"fused, in {'one launch' if count == 1 else f'{count} launches'} a step on an H100"


def _inputs(manifest: Manifest) -> Iterator[Sequence[object]]:
    types = manifest.inputs
    meanings = {STATE + entry.tensor: "recurrent state; zeros at an episode's start" for entry in manifest.state}
    for action in manifest.actions:
        meanings[MASK + action.tensor] = f"1 allowed, 0 forbidden; {'required' if action.masked else 'optional'}"
    meanings["noise"] = "uniform in (0, 1)"
    meanings |= {name: f"default {value:g}" for name, value in manifest.sampling.items()}
    for entry in manifest.observations:
        name = OBSERVATION + entry.tensor
        yield "in", name, types.pop(name), f"observation {entry.name!r}{_choices(entry)}"
        yield from _processing(entry)
        yield from _elements(entry)
    yield from (("in", name, kind, meanings[name]) for name, kind in types.items())


def _outputs(manifest: Manifest) -> Iterator[Sequence[object]]:
    types = manifest.outputs
    meanings = {}
    for action in manifest.actions:
        name = ACTION + action.tensor
        kind = _choices(action) or f": {action.distribution}, in the environment's units"
        yield "out", name, types[name], f"action {action.name!r}{kind}"
        yield from _processing(action)
        yield from _elements(action)
        meanings[PARAMS + action.tensor] = _PARAMETERS.get(action.distribution, "mean, then stddev, before scaling")
        meanings[PROBS + action.tensor] = "probabilities under the mask, temperature and epsilon"
    yield (
        "out",
        "log_prob",
        types["log_prob"],
        "of the action taken" if manifest.has_log_prob else "none: hosts give NaN",
    )
    for entry in manifest.state:
        name = NEXT_STATE + entry.tensor
        yield "out", name, types[name], f"feed back as {STATE}{entry.tensor}"
    yield from (("extra", name, "", meanings.get(name, "")) for name in manifest.extras)


def _choices(entry: Entry) -> str:
    if not entry.sizes or not entry.start:
        return ""
    if len(entry.sizes) == 1:
        return f": one of {entry.sizes[0]}, from {entry.start[0]}"
    return f": branches of {list(entry.sizes)}" + (f", from {list(entry.start)}" if any(entry.start) else "")


def _processing(entry: Entry) -> Iterator[Sequence[object]]:
    for key in ("signal",) if entry.signal else _PROCESSING:  # A robot's processing has tables of its own.
        if (value := getattr(entry, key, None)) is not None:
            yield "", "", "", f"  {key} {brief(schema.plain(value))}"


def _elements(entry: Entry) -> Iterator[Sequence[object]]:
    """Yields a line for each element that has a label, a unit or bounds, or for each labelled choice."""
    if entry.labels and len(entry.labels) != entry.size:
        starts = zip(entry.sizes or (), entry.start or (), strict=True)
        values = [first + offset for size, first in starts for offset in range(size)]
        lines = [f"{value} = {label}" for value, label in zip(values, entry.labels, strict=True)]
    elif entry.labels or entry.units or len(set(zip(entry.low or (), entry.high or (), strict=False))) > 1:
        lines = [f"[{index}] {_element(entry, index)}" for index in range(entry.size)]
    else:
        lines = [f"each {text}" for text in [_element(entry, 0)] if text]
    if len(lines) > _SHOWN:
        lines[_SHOWN - 1 :] = [f"and {len(lines) - _SHOWN + 1} more; see --json"]
    yield from (("", "", "", f"  {line}") for line in lines)


def _element(entry: Entry, index: int) -> str:
    label, unit, low, high = (
        each[index] if each else None for each in (entry.labels, entry.units, entry.low, entry.high)
    )
    words = [label, f"({unit})" if unit else None]
    words += [f"from {low:.4g}" if low is not None else None, f"to {high:.4g}" if high is not None else None]
    return " ".join(str(word) for word in words if word)
