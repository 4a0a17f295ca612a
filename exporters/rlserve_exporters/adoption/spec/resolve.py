"""Checks a spec against a graph, and decides how each tensor that the policy needs is supplied or read."""

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlserve_exporters.adoption.analyse import faults, input_roles, straighten
from rlserve_exporters.adoption.analyse.probe import Probe
from rlserve_exporters.adoption.heads.recovered import Recovered
from rlserve_exporters.adoption.heads.recovery import recover_actions
from rlserve_exporters.adoption.original import Family
from rlserve_exporters.adoption.precision import quantisation_step
from rlserve_exporters.description import io_map, io_ops, latent
from rlserve_exporters.description.blueprint import Blueprint, Head
from rlserve_exporters.description.ops import Ops
from rlserve_runtime.errors import InputError, InvalidModelError
from rlserve_runtime.format.manifest import MASK, Observation
from rlserve_runtime.format.processing import ActionProcessing
from rlserve_runtime.format.spec import ActionSpec, ObservationSpec, Spec


@dataclass(frozen=True)
class ResolvedSpec:
    """The data needed both to build the policy and to run the original.

    Attributes:
        declared: The shape of one row of each input that varies.
        tensors: The graph's tensors that the policy reads.
        recovered: The results of tracing, keyed by the action's position.
        noise: The size of one row of each input that takes normal noise, for an implicit action.
    """

    probe: Probe
    declared: io_map.Shapes
    inputs: io_map.Inputs
    outputs: io_map.Outputs
    tensors: list[str]
    recovered: Mapping[int, Recovered]
    blueprint: Blueprint
    noise: Mapping[str, int]

    def model_inputs(self, ops: Ops, ours: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns the original graph's inputs, and the part of the next state that the graph does not compute."""
        theirs, kept = io_ops.model_inputs(ops, self.inputs, ours, self.declared)
        for source, parts in _masks(self.outputs).items():
            theirs[source] = ops.concat([ours[MASK + output_slice.head.action.tensor] for output_slice in parts])
            if any(each.inverts_mask and each.spec.mask == source for each in self.recovered.values()):
                theirs[source] = ops("Sub", 1.0, theirs[source])
        if self.noise:
            draws = latent.normal_draws(ops, self.blueprint.heads, ours, list(self.noise.values()))
            theirs |= dict(zip(self.noise, draws, strict=True))
        return theirs, kept


def apply_settings(probe: Probe, spec: Spec) -> None:
    """Fixes the spec's constant and noise inputs, and inlines the `If` branches that this makes constant."""
    for name, value in spec.constants.items():
        probe.fix(io_map.require_key("input", name, probe.examples), value)
    for name in spec.noise:
        straighten.fix_noise(probe, io_map.require_key("input", name, probe.examples))
    straighten.take_fixed_branches(probe)


def resolve_spec(probe: Probe, spec: Spec, family: Family, name: str) -> ResolvedSpec:
    io_map.require_actions(spec)
    _check_inputs(probe, spec)
    stated = _with_sources(probe, spec)
    spec, recovered = recover_actions(probe, stated)
    tensors = list(dict.fromkeys(_tensors_read(spec)))
    faults.refuse_faulty_export(probe, tensors, name)
    noise = _network_noise(probe, spec, tensors, name)
    state = {key for each in spec.state for key in each.source}
    masks = {each.mask for each in spec.actions if each.mask}
    needed = probe.origins(*tensors) | state | {each.source for each in spec.observations}
    declared = {
        key: input_roles.state_shape(probe, key) if key in state else probe.row_shape(key)
        for key in probe.inputs
        if key in needed and key not in masks and key not in noise
    }
    for key in probe.inputs:
        if key not in needed and input_roles.has_effect(probe, key, tensors):
            raise io_map.unfed(key)
    free = [key for key in declared if key not in state]
    if len(free) > 1 and not spec.observations:
        raise InputError(
            f"The model reads the inputs {', '.join(map(repr, free))}, but the spec has no observations. "
            "Name each as the source of an observation or state, or under constants."
        )
    inputs = io_map.plan_inputs(_with_kinds(probe, spec, declared), declared)
    fed = [io_map.require_key("input", term.source, declared) for term in inputs.fed]
    for key in declared.keys() - state - set(fed):
        raise io_map.unfed(key)
    outputs = io_map.plan_outputs(inputs, {key: probe.row_shape(key) for key in tensors})
    for source, parts in _masks(outputs).items():
        if (count := sum(output_slice.head.width for output_slice in parts)) != probe.row_size(source):
            raise InputError(
                f"The model's mask {source!r} has {probe.row_size(source)} columns, but the spec's actions have "
                f"{count} choices. Check their sizes."
            )
    blueprint = io_map.blueprint_of(inputs, outputs)
    blueprint = dataclasses.replace(
        blueprint,
        observations=tuple(_marked_if_learnt(entry, family) for entry in blueprint.observations),
        heads=_with_draws(map(_as_stated, blueprint.heads, stated.in_callers_order().actions), sum(noise.values())),
        typical={**blueprint.typical, **_typical(probe, inputs, family)},
        quantisation_step=quantisation_step(probe, tensors),
        source=family.source,
        trainer_version=family.trainer_version,
    )
    return ResolvedSpec(probe, declared, inputs, outputs, tensors, recovered, blueprint, noise)


def _network_noise(probe: Probe, spec: Spec, tensors: list[str], name: str) -> dict[str, int]:
    """Turns an implicit action's draws into inputs, and returns their sizes. Refuses any other draw that is left."""
    is_implicit = any(each.distribution == "implicit" for each in spec.actions)
    noise = straighten.feed_normal_draws(probe, tensors) if is_implicit else []
    if draws := straighten.hidden_draws(probe, tensors):
        advice = "Export it with dropout off, or with the distribution's parameters as outputs."
        if all(probe.draws.get(each) == "normal" for each in draws):
            advice = "For a diffusion or flow policy, give the action distribution = 'implicit'."
            if not probe.origins(*tensors).issuperset(draws):
                advice = "They are inside a loop or a branch. Export it unrolled, or with its noise as an input."
        raise InvalidModelError(
            f"{name} draws random numbers ({', '.join(draws[:5])}) in a way that is not one Gaussian, categorical or "
            f"Bernoulli draw at an action's end, so its decisions could not be replayed. {advice}"
        )
    if is_implicit and not noise:
        raise InputError(
            f"The spec has an implicit action, but {name} draws no normal noise. Name the input that takes it under "
            "noise, or write distribution = 'deterministic'."
        )
    return {key: probe.row_size(key) for key in noise}


def _with_draws(heads: Iterable[Head], count: int) -> tuple[Head, ...]:
    heads = tuple(heads)
    owner = next((head for head in heads if head.action.distribution == "implicit"), None)
    return tuple(dataclasses.replace(head, draws=count) if head is owner else head for head in heads)


def _marked_if_learnt(entry: Observation, family: Family) -> Observation:
    is_learnt = any((entry.mean, entry.stddev) == (each.mean, each.stddev) for each in family.learnt_normalizers)
    return dataclasses.replace(entry, learnt=is_learnt or None)


def _as_stated(head: Head, stated: ActionSpec) -> Head:
    """Makes the manifest record the spec's processing only, without the steps that tracing found in the graph."""
    keys = {key: getattr(stated, key) for key in vars(ActionProcessing())}
    return dataclasses.replace(head, action=dataclasses.replace(head.action, **keys))


def _check_inputs(probe: Probe, spec: Spec) -> None:
    """Raises unless each input that the spec names exists and has only one role."""
    shared = [{each.source for each in spec.observations}, {each.mask for each in spec.actions}]
    named = [key for keys in shared for key in keys if key]
    named += [*spec.constants, *spec.noise, *(key for each in spec.state for key in each.source)]
    for key in sorted(named):
        if named.count(io_map.require_key("input", key, probe.examples)) > 1:
            raise InputError(f"The spec gives the input {key!r} two roles. Keep one.")
    if not probe.inputs:
        raise InputError("The spec leaves the model no input that varies. Make one of them an observation.")


def _masks(outputs: io_map.Outputs) -> dict[str, list[io_map.OutputSlice]]:
    sources = dict.fromkeys(output_slice.spec.mask for output_slice in outputs.slices)
    return {
        source: [output_slice for output_slice in outputs.slices if output_slice.spec.mask == source]
        for source in sources
        if source
    }


def _tensors_read(spec: Spec) -> Iterable[str]:
    for each in spec.actions:
        yield from (key for key in (each.source, each.stddev, each.log_stddev) if isinstance(key, str))
    yield from (key for each in spec.state for key in each.next)
    yield from (spec.extra_sources.get(extra, extra) for extra in spec.extras if io_map.is_own(extra))


def _with_sources(probe: Probe, spec: Spec) -> Spec:
    """Fills in each action's source, and checks that every tensor that the spec reads exists in the graph."""
    taken = set(_tensors_read(spec))
    free = [key for key in input_roles.working_outputs(probe) if key not in taken]
    actions = tuple(
        # Tracing adds keys of its own, in the model's order.
        dataclasses.replace(each.in_models_order(), source=io_map.source_of(each, each.name or "action", free))
        for each in spec.actions
    )
    spec = dataclasses.replace(spec, actions=actions)
    for key in _tensors_read(spec):
        if not isinstance(probe.values.get(key), np.ndarray):
            io_map.require_key("output", key, dict.fromkeys(probe.outputs))
    return spec


def _with_kinds(probe: Probe, spec: Spec, declared: io_map.Shapes) -> Spec:
    terms = io_map.plan_inputs(spec, declared).terms
    observations = tuple(_with_kind(probe, term) if term.source in declared else term.spec for term in terms)
    return dataclasses.replace(spec, observations=observations)


def _with_kind(probe: Probe, term: io_map.InputTerm) -> ObservationSpec:
    """Treats a uint8 input as an image, and one that indexes a table as discrete, unless the spec says otherwise."""
    own = term.spec
    if own.dtype is None and probe.values[term.source].dtype == np.uint8:
        return dataclasses.replace(own, dtype="uint8")
    is_bare = not (own.dtype or own.sizes or own.low or own.high or own.is_internal)
    if is_bare and term.entry.size == probe.row_size(term.source):
        return dataclasses.replace(own, sizes=input_roles.table_sizes(probe, term.source))
    return own


def _typical(probe: Probe, inputs: io_map.Inputs, family: Family) -> dict[str, Any]:
    """Returns the typical mean and stddev of observations that fill an input and that the spec does not scale."""
    found = {
        term.entry.name: family.typical.get(term.source) or input_roles.normaliser(probe, term.source)
        for term in inputs.fed
        if term.entry.size == probe.row_size(term.source)
        and not (term.spec.mean or term.spec.stddev or term.spec.scale)
    }
    return {name: typical for name, typical in found.items() if typical}
