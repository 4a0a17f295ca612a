"""Verifies a written policy against its source, through the runtime that will load it."""

import dataclasses
from pathlib import Path

from rlserve_exporters.description.blueprint import Blueprint
from rlserve_exporters.verification import trajectory
from rlserve_runtime.engines.select import open_engine, open_verified
from rlserve_runtime.engines.verified import engine_errors, first_mismatch
from rlserve_runtime.errors import InvalidModelError
from rlserve_runtime.format.policy_file import read_policy_file

_STEPS = 24
_ROWS = 5


def verify_export(
    path: Path,
    source: trajectory.SourcePolicy,
    blueprint: Blueprint,
    way_out: str = "export a SavedModel",
    known_cause: str | None = None,
) -> None:
    """Raises unless the file, unpruned and in each pruned form, acts as `source` does over a trajectory.

    Args:
        known_cause: The explanation to give for a mismatch, if the caller has reason to expect one.
    """
    file = dataclasses.replace(read_policy_file(path), name="The exported policy")
    engine = open_engine(file)
    ways = trajectory.ways_of_calling(file.manifest)
    steps = trajectory.record(source, blueprint, ways * (_STEPS // len(ways)), _ROWS)
    for fixed in map(dict, reversed(ways)):
        with engine_errors(file.name, f"Check that the model takes any batch size, or {way_out}."):
            program = engine.prepare(fixed, [*file.manifest.outputs, *file.manifest.extras])
            mismatch = first_mismatch(program, steps, fixed)
            alone = first_mismatch(program, [trajectory.last_row(step) for step in steps], fixed)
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
    open_verified(file)
