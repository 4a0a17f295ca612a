"""Checks a checkpoint by trying to resume it and to export it."""

import tempfile
import warnings
from pathlib import Path

from rlserve.exporting import export
from rlserve.training.checkpoints.checkpoint import opened, stored_release
from rlserve.training.checkpoints.run_state import RunState
from rlserve.training.checkpoints.stored_run import read_run, run_checkpoint
from rlserve_runtime.compatibility.report import Finding, found
from rlserve_runtime.compatibility.rules import Rule
from rlserve_runtime.errors import IncompatibleModelError, InputError, InvalidModelError, VersionWarning
from rlserve_runtime.format.spec import SpecSource


def try_checkpoint(prefix: Path, spec: SpecSource | None) -> tuple[list[Finding], bytes | None]:
    """Returns the findings, and the bytes of the checkpoint's ONNX export, or None if the export fails."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", VersionWarning)  # It is a finding here.
        findings, described = _try_resuming(prefix)
        if not described:
            return findings, None
        try:
            with tempfile.TemporaryDirectory() as folder:
                return findings, export(prefix, Path(folder, "policy.onnx"), spec).read_bytes()
        except (InvalidModelError, IncompatibleModelError) as error:
            return [*findings, found(Rule.EXPORT_FAILED, "checkpoint", detail=str(error))], None


def _try_resuming(prefix: Path) -> tuple[list[Finding], bool]:
    """Returns the findings, and whether an export can be tried: the checkpoint is intact and describes a network."""
    findings, run = [], None
    try:
        with opened(prefix) as (_, reader):
            written_by, current = str(stored_release(reader)), " ".join(run_checkpoint().trained_by)
        run = read_run(prefix)
        if written_by != current:
            findings.append(found(Rule.CHECKPOINT_VERSION_DIFFERS, "trainer_version", current, written_by))
        RunState(run.config, run.spaces, prefix)
    except InvalidModelError as error:
        return [found(Rule.CHECKPOINT_DAMAGED, "checkpoint", detail=str(error))], False
    except (IncompatibleModelError, InputError) as error:
        findings.append(found(Rule.CHECKPOINT_NOT_RESUMABLE, "checkpoint", detail=str(error)))
    return findings, run is not None
