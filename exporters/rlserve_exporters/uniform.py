"""Writes a policy that ignores its observations, and gives every allowed action the same chance."""

import dataclasses
import hashlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx

from rlserve_exporters import atomic
from rlserve_exporters.description.annotation import with_policy_keys
from rlserve_exporters.description.blueprint import Blueprint, Head
from rlserve_exporters.description.from_contract import actions_of, observations_of
from rlserve_exporters.onnx_graph.builder import GraphBuilder
from rlserve_exporters.onnx_graph.write import policy_model, seal
from rlserve_exporters.sampling.numpy import sample
from rlserve_exporters.verification import trajectory
from rlserve_exporters.verification.verify import verify_export
from rlserve_runtime.compatibility.compare import against_contract
from rlserve_runtime.compatibility.report import Report, judged
from rlserve_runtime.errors import InputError
from rlserve_runtime.format import reference
from rlserve_runtime.format.manifest import OBSERVATION, UNIFORM, Action
from rlserve_runtime.format.spec import Spec
from rlserve_runtime.format.versions import RELEASE
from rlserve_runtime.support.arrays import Array
from rlserve_runtime.support.schema import SchemaError


def write_uniform(contract: Spec, out: Path) -> None:
    """Writes `out` only if the file meets the contract, and acts as the numpy sampler does."""
    blueprint = _blueprint(contract)

    def source(inputs: Mapping[str, Array]) -> dict[str, Array]:
        rows, heads = len(inputs["noise"]), blueprint.heads
        flat = {name: np.full((rows, head.width), _flat_value(head)) for head in heads for name in head.parameters}
        return sample(heads, flat, inputs)

    manifest = blueprint.manifest(hashlib.sha256(blueprint.manifest().to_json().encode()).hexdigest()[:16])
    steps = trajectory.record_reference(source, blueprint)
    with atomic.staging(out) as folder:
        staged = folder / "partial"
        staged.write_bytes(seal(_model(blueprint), dataclasses.replace(manifest, reference=reference.encode(steps))))
        verify_export(staged, source, blueprint)
        atomic.commit(staged, out)


def _blueprint(contract: Spec) -> Blueprint:
    if contract.defaults.temperature == 0 and contract.defaults.epsilon != 1:
        raise InputError("At the contract's defaults.temperature of 0, a policy does not choose at random. Remove it.")
    stated = contract.in_callers_order()
    blueprint = Blueprint(
        observations=observations_of(stated),
        heads=tuple(map(_head, actions_of(stated))),
        source={"trainer": "rlserve", "algorithm": UNIFORM},
        trainer_version=RELEASE,
    )
    try:
        blueprint = with_policy_keys(blueprint, contract)
    except SchemaError as error:
        raise InputError(f"In the contract, {error}") from None
    report = Report("", judged(against_contract(contract, blueprint.manifest()), contract.waivers), strict=True)
    if not report.ok:
        unmet = ", ".join(f"{each.place} ({each.change})" for each in report.failures)
        raise InputError(f"A uniform policy cannot meet these keys of the contract: {unmet}. Remove them.")
    return blueprint


def _head(action: Action) -> Head:
    if action.sizes:
        return Head(action)
    low, high = Head(action).bounds
    if not (np.isfinite([low, high]).all() and (low < high).all()):
        raise InputError(f"The action {action.name!r} has no range to be uniform over. Give it a finite low and high.")
    return Head(dataclasses.replace(action, distribution="beta"))


def _flat_value(head: Head) -> float:
    """Equal scores make a choice uniform, and Beta(1, 1) is uniform between the bounds."""
    return 0.0 if head.action.sizes else 1.0


def _model(blueprint: Blueprint) -> onnx.ModelProto:
    """The parameters are a layer with zero weights. It reads each observation, so that every engine checks them."""
    graph, entries = GraphBuilder(), blueprint.observations
    x = graph.concat([graph.reshape(graph.to_float(OBSERVATION + entry.tensor), entry.size) for entry in entries])
    zero = graph("MatMul", x, np.zeros((sum(entry.size for entry in entries), 1)))
    network = {
        name: graph("Add", zero, np.full(head.width, _flat_value(head)))
        for head in blueprint.heads
        for name in head.parameters
    }
    return policy_model(graph, network, blueprint)
