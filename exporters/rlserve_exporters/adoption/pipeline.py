"""Runs the adoption steps, which turn an original model and a spec into a verified policy file."""

import contextlib
import dataclasses
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import onnx
from onnx import numpy_helper

from rlserve_exporters import atomic
from rlserve_exporters.adoption.analyse import faults, input_roles
from rlserve_exporters.adoption.analyse.batch_axis import examine
from rlserve_exporters.adoption.analyse.probe import Probe, RunError
from rlserve_exporters.adoption.families import recognise
from rlserve_exporters.adoption.gpu_ops import forecast
from rlserve_exporters.adoption.oracle import Oracle
from rlserve_exporters.adoption.original import Family, Original
from rlserve_exporters.adoption.precision import widened
from rlserve_exporters.adoption.rebatch import opsets
from rlserve_exporters.adoption.rebatch.rewrite import add_batched
from rlserve_exporters.adoption.spec.draft import SpecNeeded, draft_spec
from rlserve_exporters.adoption.spec.layers import Given
from rlserve_exporters.adoption.spec.merge import overlay
from rlserve_exporters.adoption.spec.resolve import ResolvedSpec, apply_settings, resolve_spec
from rlserve_exporters.description import io_ops
from rlserve_exporters.onnx_graph.builder import GraphBuilder
from rlserve_exporters.onnx_graph.large_weights import Weights, set_aside
from rlserve_exporters.onnx_graph.write import OPSET, policy_model, seal
from rlserve_exporters.verification import trajectory
from rlserve_exporters.verification.verify import verify_export
from rlserve_runtime.acting.policy import load
from rlserve_runtime.errors import InputError, InvalidModelError
from rlserve_runtime.format import reference
from rlserve_runtime.format.onnx_proto import stored_tensors
from rlserve_runtime.format.spec import Spec

_OUR_FAULT = (
    "The original runs, and the spec fits it. Either its results hang on rounding, or rlserve rewrote an op wrongly."
)


@dataclass(frozen=True)
class Adoption:
    """The result of `rlserve.adopt`. It is path-like, so it can be passed to `rlserve.load`.

    Attributes:
        family: The tool that the original was recognised to come from, or None.
        changes: A sentence for each thing that was changed or assumed.
        off_gpu: For "cuda" and "webgpu", the ops that are not known to run there. Empty means that all ops do.
    """

    path: Path
    family: str | None
    changes: tuple[str, ...]
    off_gpu: dict[str, list[str]]

    def __fspath__(self) -> str:
        return str(self.path)


def prepared(original: Original) -> Original:
    """Returns the original as `adopt` and `draft` take it. Drop the argument: a large one has lost its weights."""
    with _blaming(original):
        original = widened(original)
        model, weights = set_aside(original.model)
    return dataclasses.replace(original, model=model, weights=weights)


def adopt(original: Original, given: Given, out: Path) -> Adoption:
    """Writes `out` only if the file acts as the original does."""
    if out.exists() and any(out.samefile(each) for each in original.files):
        raise InputError(f"{out} is the original, which adopt never changes. Choose another name for the policy.")
    with _blaming(original):
        probe, family, batch_change = _understand(original, given)
        if family.needs_spec and given.spec is None:
            faults.refuse_faulty_export(probe, probe.outputs[:1], original.name)
            raise SpecNeeded(original.name, family, draft_spec(probe, family, given.notes))
        merged, notes = given.over(family)
        plan = resolve_spec(probe, merged, family, original.name)
        model, large, looped = _build(plan)
        _write(model, large, original, plan, out)
    changes = [
        *given.notes,
        *original.changes,
        *family.notes,
        *notes,
        *(each.change for each in plan.recovered.values()),
    ]
    changes += filter(None, [batch_change, *_changes(plan, looped)])
    return Adoption(out, family.title, tuple(dict.fromkeys(changes)), forecast(out.read_bytes()))


def draft(original: Original, given: Given) -> str:
    """Returns a draft spec, whether or not the original needs one."""
    with _blaming(original):
        probe, family, _ = _understand(original, given)
        if not family.needs_spec and (given.config or given.robot or given.spec):
            family = dataclasses.replace(family, spec=given.over(family)[0])
        return draft_spec(probe, family, given.notes)


@contextlib.contextmanager
def _blaming(original: Original) -> Iterator[None]:
    """Turns errors from an unusual graph (such as an output with no batch axis) into `InvalidModelError`."""
    try:
        yield
    except RunError as error:
        raise InvalidModelError(f"{original.name} has a graph that cannot run: {error}") from error
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise InvalidModelError(
            f"{original.name} has a graph that adopt cannot follow ({type(error).__name__}: {error}). "
            "Each of its inputs and outputs must have one row for each agent."
        ) from error


def _understand(original: Original, given: Given) -> tuple[Probe, Family, str | None]:
    spec = given.spec or Spec()
    probe, batch_change = examine(original, spec)
    faults.refuse_constant_graph(probe, original.name)
    apply_settings(probe, spec)
    family = given.describe(probe, (original.family or recognise)(probe))
    apply_settings(probe, overlay(family.spec, spec))
    return probe, family, batch_change


def _build(plan: ResolvedSpec) -> tuple[onnx.ModelProto, Weights, list[str]]:
    """Returns the policy's graph, the weights that it takes as inputs, and the ops that force it to loop over rows."""
    graph = GraphBuilder(sets_aside=bool(plan.probe.weights))
    ours = {name: name for name in plan.blueprint.manifest().inputs}
    theirs, kept = plan.model_inputs(graph, ours)
    for source in dict.fromkeys(f.source for f in plan.inputs.fed if f.entry.tensor_type.dtype != "float32"):
        theirs[source] = graph.to_float(theirs[source])
    shaped = {name: (tensor, plan.declared.get(name, (plan.probe.row_size(name),))) for name, tensor in theirs.items()}
    results, looped = add_batched(graph, opsets.extract(plan.probe, plan.tensors), shaped)
    network = kept | io_ops.network_outputs(graph, plan.inputs, plan.outputs, ours, results)
    return policy_model(graph, network, plan.blueprint), graph.large, looped


def _write(model: onnx.ModelProto, large: Weights, original: Original, plan: ResolvedSpec, out: Path) -> None:
    given, aside = (original.in_float16, {}) if original.in_float16 else (original.model, original.weights)
    stored = (tensor for tensor in stored_tensors(given) if tensor.data_type != onnx.TensorProto.INT64)
    blueprint = plan.blueprint.with_weights([*map(numpy_helper.to_array, stored), *aside.values()])
    oracle, graph = Oracle(original, plan), model.SerializeToString(deterministic=True)
    manifest = blueprint.manifest(hashlib.sha256(blueprint.manifest().to_json().encode() + graph).hexdigest()[:16])
    steps = trajectory.record_reference(oracle, blueprint)
    with atomic.staging(out) as folder:
        staged = folder / "partial"
        staged.write_bytes(seal(model, dataclasses.replace(manifest, reference=reference.encode(steps)), large))
        verify_export(
            staged, oracle, blueprint, "export it without that op", _OUR_FAULT, (graph, large) if large else None
        )
        if original.final_check:
            original.final_check(load(staged))
        atomic.commit(staged, out)


def _changes(plan: ResolvedSpec, looped: list[str]) -> list[str]:
    probe, spec, changes = plan.probe, plan.inputs.spec, []
    if (opset := opsets.opset_of(probe)) != OPSET:
        changes.append(f"Moved from opset {opset} to {OPSET}.")
    for memory in plan.inputs.memory:
        pairs = ", ".join(f"{a} from {b}" for a, b in zip(memory.spec.source, memory.spec.next, strict=True))
        changes.append(f"Made the state {memory.entry.name!r}, batch first ({pairs}).")
        if any(memory.is_window(probe.row_shape(key)) for key in memory.spec.next):
            end = "last" if plan.inputs.history.order == "oldest_first" else "first"
            changes.append(f"It is a window of {memory.shape[0]} rows, and each step's output becomes the {end}.")
    if kept := [term.entry.name for term in plan.inputs.terms if term.earlier or term.spec.feedback]:
        changes.append(f"The policy now keeps the earlier values of: {', '.join(kept)}.")
    if normalised := [term.entry.name for term in plan.inputs.terms if term.spec.mean or term.spec.stddev]:
        changes.append(f"Put the normaliser of {', '.join(normalised)} into the graph, so pass raw observations.")
    readings = plan.inputs.observations
    if any(entry.signal for entry in readings):
        changes.append(f"Pass raw readings, in SI units: {', '.join(entry.name for entry in readings)}.")
    elif scaled := [entry.name for entry in readings if entry.outside == "clip" or entry.offset or entry.scale]:
        changes.append(f"Put the scale, offset or clip of {', '.join(scaled)} into the graph, so pass raw values.")
    if chunk := (action := plan.outputs.actions[0]).chunk:
        way = "from a queue" if action.ensemble is None else "averaged over all the chunks that predict it"
        changes.append(f"The model gives {chunk} steps at once. The policy gives one, {way}.")
    if step := plan.blueprint.quantisation_step:
        changes.append(f"The original is quantised, so it was verified within one step of its output, {step:.2g}.")
    if any(each.inverts_mask for each in plan.recovered.values()):
        changes.append("The graph's mask has 1 for forbidden. Pass the policy its opposite, with 1 for allowed.")
    if plan.noise:
        count = sum(plan.noise.values())
        changes.append(
            f"The network's {count} normal draws come from the agent's seed. There is no log_prob: it is NaN."
        )
    masks = {each.mask for each in spec.actions}
    if gone := [name for name in probe.examples if name not in {*plan.declared, *masks, *plan.noise}]:
        changes.append(f"Dropped inputs that are fixed or have no effect: {', '.join(gone)}.")
    used = {*plan.tensors, *(name for each in plan.recovered.values() for name in each.tensors)}
    if unused := [name for name in input_roles.working_outputs(probe) if name not in used]:
        changes.append(f"Left out the outputs {', '.join(unused)}.")
    if looped:
        changes.append(f"Wrapped the graph in a loop over rows, because of: {', '.join(looped)}.")
    return changes
