"""K-Scale archives: a gzipped tar with a graph for the initial state, a graph for one step, and the joint names."""

import dataclasses
import gzip
import io
import json
import tarfile
import zlib
from pathlib import Path

from rlserve_exporters.adoption.analyse.probe import Probe, runner
from rlserve_exporters.adoption.families.common import observations_of
from rlserve_exporters.adoption.original import Family, Original
from rlserve_exporters.adoption.read.onnx_file import read_onnx
from rlserve_runtime.engines.onnxruntime.dry_run import dry_run
from rlserve_runtime.errors import InvalidModelError
from rlserve_runtime.format.processing import StateSpec
from rlserve_runtime.format.spec import ActionSpec, Spec
from rlserve_runtime.support import limits

_MEMBERS = ("init_fn.onnx", "step_fn.onnx", "metadata.json")
_CHUNK = 2**20


def read_archive(data: bytes, name: str, path: Path | None) -> Original:
    """Reads the archive in memory. Nothing is extracted to disk."""
    try:
        with tarfile.open(fileobj=_unpacked(data, name), mode="r:") as archive:
            first, step, text = (_member(archive, each) for each in _MEMBERS)
        joints = tuple(map(str, json.loads(text)["joint_names"]))
    except (tarfile.TarError, zlib.error, OSError, EOFError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise InvalidModelError(
            f"{name} is compressed, but is not a complete K-Scale archive of {', '.join(_MEMBERS)} ({error}). "
            "If it is a compressed ONNX file, unpack it."
        ) from None
    start = read_onnx(first, f"{_MEMBERS[0]} in {name}").model

    def family(probe: Probe) -> Family:
        if "carry" not in probe.examples or len(probe.outputs) != 2:
            raise InvalidModelError(f"The step in {name} must take `carry`, and give joint targets and the next carry.")
        dry_run(start, {}, f"{_MEMBERS[0]} in {name}")
        (initial,) = runner(start, [start.graph.output[0].name])({}).values()
        targets, carry = probe.outputs
        labels = joints if len(joints) == probe.row_size(targets) else None
        values = tuple(initial.ravel().tolist()) if initial.any() else None
        spec = Spec(
            observations=observations_of([each for each in probe.inputs if each != "carry"]),
            actions=(ActionSpec(source=targets, distribution="deterministic", labels=labels),),
            state=(StateSpec(name="carry", source=("carry",), next=(carry,), initial=values),),
        )
        return Family(title="K-Scale", spec=spec, source={"trainer": "kinfer"})

    return dataclasses.replace(read_onnx(step, name), files=(path,) if path else (), family=family)


def _unpacked(data: bytes, name: str) -> io.BytesIO:
    """Decompresses the archive and checks the size limit while reading, since its stated sizes may be false."""
    tar = io.BytesIO()
    with gzip.open(io.BytesIO(data)) as file:
        while part := file.read(_CHUNK):
            if tar.tell() + tar.write(part) > limits.ARCHIVE.most:
                raise InvalidModelError(limits.ARCHIVE.refusal(name))
    tar.seek(0)
    return tar


def _member(archive: tarfile.TarFile, name: str) -> bytes:
    member = archive.getmember(name)
    file = archive.extractfile(member) if member.isfile() and not member.issparse() else None
    if file is None:
        raise ValueError(f"{name} is not a regular file")
    return file.read()
