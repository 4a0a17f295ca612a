"""`rlserve.compile`: compiles a policy to C, WebAssembly, a shared library or a CUDA kernel."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from rlserve.compiling import zig
from rlserve_exporters import atomic
from rlserve_exporters.destination import require_marked
from rlserve_runtime.compiler import UnsupportedError
from rlserve_runtime.compiler.pipeline import Compiler
from rlserve_runtime.compiler.targets import cuda
from rlserve_runtime.compiler.targets.c.csharp import render_csharp
from rlserve_runtime.compiler.targets.c.files import CFiles, Footprint, render
from rlserve_runtime.compiler.targets.cuda_tiles import CARDS, Card, wanted_rows
from rlserve_runtime.engines.gpu.discovery import require_cuda_bindings
from rlserve_runtime.engines.options import ResolvedOptions, requested_options, resolve
from rlserve_runtime.engines.select import open_verified
from rlserve_runtime.engines.signature import Signature
from rlserve_runtime.errors import InputError
from rlserve_runtime.format.manifest import Manifest
from rlserve_runtime.format.noise import checked_counter
from rlserve_runtime.format.policy_file import MANIFEST_KEY, Source, read_policy_file
from rlserve_runtime.support.messages import brief

TARGETS = ("c", "wasm", "library", "cuda")

_TARGETS_OF = {"platforms": ("library",), "fma": ("c", "library"), "arch": ("cuda",), "batch": ("cuda",)}
_LONGEST_NAME = 100


@dataclass(frozen=True)
class Compiled:
    """The files that `compile` wrote, and the memory that they need. A CUDA kernel has no footprint."""

    files: list[Path]
    footprint: Footprint | None


def compile(
    file: Source,
    out: str | os.PathLike[str],
    *,
    target: str = "c",
    name: str | None = None,
    extras: Iterable[str] = (),
    fma: bool = False,
    platforms: Iterable[str] = (),
    arch: str | None = None,
    batch: int | None = None,
) -> Compiled:
    """Compiles a policy's whole decision into code that needs neither Python nor onnxruntime.

    Args:
        file: An ONNX policy's path or bytes.
        out: The folder to write to.
        target: "c", "wasm", "library" (shared libraries and a C# class) or "cuda".
        name: An identifier, for the files and functions. The default is made from the file's stem.
        extras: Names from the manifest's `extras` that each decision also has.
        fma: Use fused multiply-adds. That is faster, but the last bits then differ between processors.
        platforms: The libraries to build, such as "windows-x86_64". The default is this machine's.
        arch, batch: For "cuda": the GPU's architecture ("sm_90"), and the size of the group (4096).

    Raises:
        InputError: An argument is wrong, or the compiler cannot take the policy. Nothing is written.
        Error: The target's extra is missing.
    """
    platforms = [platforms] if isinstance(platforms, str) else list(dict.fromkeys(platforms))
    _require_among("target", [target], TARGETS)
    for option, value in (("platforms", platforms), ("fma", fma), ("arch", arch), ("batch", batch)):
        if value and target not in _TARGETS_OF[option]:
            raise InputError(f"{option} is only for the target {' or '.join(_TARGETS_OF[option])}. Leave it out.")
    platforms = platforms or [zig.this_platform()] * (target == "library")
    _require_among("platform", platforms, zig.PLATFORMS)
    _require_among("arch", [arch := arch or "sm_90"], list(CARDS))
    policy, stem = read_policy_file(file), _checked_name(name, file)
    if not isinstance(policy.content, bytes):
        raise InputError(f"{policy.name} is a SavedModel, and only ONNX can be compiled. Export it as ONNX.")
    options, footprint = resolve(policy.manifest, requested_options(False, None, None, extras)), None
    open_verified(policy)
    try:
        if target == "cuda":
            rows = wanted_rows(CARDS[arch], checked_counter("batch", 4096 if batch is None else batch))
            contents = _for_cuda(policy.content, policy.manifest, options, stem, CARDS[arch], rows)
        else:
            files = render(policy.content, policy.manifest, stem, options.extras, bool(fma))
            contents, footprint = _from_c(files, target, platforms, bool(fma)), files.footprint
    except UnsupportedError as reason:
        raise InputError(f"{policy.name} cannot be compiled: {reason}. onnxruntime can still run it.") from None

    marks = {".wasm": MANIFEST_KEY, ".cubin": ".nv.info"} | dict.fromkeys(
        (".h", ".c", ".cs", ".cu"), "Written by rlserve"
    )
    written = {Path(out, relative): data for relative, data in contents.items()}
    for path in written:
        require_marked(path, marks.get(path.suffix, f"{stem}_self_test").encode())
    for path, data in written.items():
        atomic.write_bytes(path, data)
    return Compiled(list(written), footprint)


def _from_c(files: CFiles, target: str, platforms: Sequence[str], fma: bool) -> dict[str, bytes]:
    name = files.interface.name
    if target == "wasm":
        return {f"{name}.wasm": zig.build_wasm(files)}
    if target == "c":
        return {f"{name}.h": files.header.encode(), f"{name}.c": files.source.encode()}
    contents = {f"{name}.h": files.header.encode(), f"{name}.cs": render_csharp(files.interface).encode()}
    for platform in platforms:
        contents |= {f"{platform}/{each}": data for each, data in zig.build_library(files, platform, fma).items()}
    return contents


def _for_cuda(
    data: bytes, manifest: Manifest, options: ResolvedOptions, name: str, card: Card, rows: int
) -> dict[str, bytes]:
    """The kernel is for a group with the default temperature and epsilon, and only the required masks."""
    graph = Compiler(data, manifest).graph(
        dict(Signature(manifest).usual(options)), [*manifest.outputs, *options.extras]
    )
    source = cuda.render(graph, card, rows).text
    require_cuda_bindings()
    from rlserve_runtime.engines.gpu.fused import nvrtc

    return {f"{name}.cu": source.encode(), f"{name}.cubin": nvrtc.build(source, card.arch)[0]}


def _require_among(what: str, values: Iterable[str], choices: Sequence[str]) -> None:
    for value in values:
        if value not in choices:
            raise InputError(f"{what} cannot be {brief(value)}. Choose from: {', '.join(choices)}.")


def _checked_name(name: object, file: Source) -> str:
    if name is None:
        return _identifier(Path(file).stem) if isinstance(file, str | os.PathLike) else "policy"
    if not isinstance(name, str) or name != _identifier(name):
        raise InputError(f"name is {brief(name)}, but must be an identifier, such as {_identifier(str(name))!r}.")
    return name


def _identifier(text: str) -> str:
    name = "_".join(re.findall("[A-Za-z0-9]+", text))[:_LONGEST_NAME].rstrip("_")
    return name if name[:1].isalpha() else f"policy_{name}".rstrip("_")
