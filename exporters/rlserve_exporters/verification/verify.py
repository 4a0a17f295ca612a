"""Verifies a written policy against its source, through the runtime that will load it."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path

from rlserve_exporters.description.blueprint import Blueprint
from rlserve_exporters.onnx_graph.large_weights import Weights
from rlserve_exporters.verification import trajectory
from rlserve_runtime.engines.select import open_engine, open_verified
from rlserve_runtime.engines.verified import engine_errors, first_mismatch
from rlserve_runtime.errors import InvalidModelError
from rlserve_runtime.format.policy_file import read_policy_file
from rlserve_runtime.format.reference import ReferenceStep

_STEPS = 24
_STEPS_IF_LARGE = 12
_ROWS = 5


def verify_export(
    path: Path,
    source: trajectory.SourcePolicy,
    blueprint: Blueprint,
    way_out: str = "export a SavedModel",
    known_cause: str | None = None,
    large: tuple[bytes, Weights] | None = None,
) -> None:
    """Raises unless the file, unpruned and in each pruned form, acts as `source` does over a trajectory.

    Args:
        known_cause: The explanation to give for a mismatch, if the caller has reason to expect one.
        large: For a large network, the file's graph with its weights as inputs, and those weights. That runs in the
            file's place, on fewer steps, since opening the file for each kind of call would copy them all each time.
    """
    file = dataclasses.replace(read_policy_file(path), name="The exported policy")
    file, weights = (dataclasses.replace(file, content=large[0]), large[1]) if large else (file, {})
    engine = open_engine(file)
    ways = trajectory.ways_of_calling(file.manifest)
    rounds, rows = (max(1, _STEPS_IF_LARGE // len(ways)), 2) if large else (_STEPS // len(ways), _ROWS)
    recorded = trajectory.record(source, blueprint, ways * rounds, rows)

    def fed(steps: Iterable[ReferenceStep]) -> list[ReferenceStep]:
        return [ReferenceStep({**step.inputs, **weights}, step.outputs) for step in steps]

    for position, fixed in reversed(list(enumerate(map(dict, ways)))):
        steps = recorded[position :: len(ways)] if large else recorded
        with engine_errors(file.name, f"Check that the model takes any batch size, or {way_out}."):
            program = engine.prepare(fixed, [*file.manifest.outputs, *file.manifest.extras])
            mismatch = first_mismatch(program, fed(steps), fixed)
            alone = first_mismatch(program, fed(map(trajectory.last_row, steps)), fixed)
        if mismatch:
            raise InvalidModelError(
                f"The export does not act as the model does: {mismatch}. Nothing was written. "
                + (known_cause or f"Look for an op that converts inexactly, or {way_out}.")
            )
        if alone:
            raise InvalidModelError(
                f"The model's rows influence one another: acting alone, {alone}. Nothing was written. "
                "Look for a reduction over the batch axis, such as batch normalisation in training mode."
            )
    if not large:
        open_verified(file)
