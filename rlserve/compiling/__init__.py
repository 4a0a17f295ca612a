"""`rlserve.compile`: compiles a policy to C, WebAssembly, a shared library or a CUDA kernel."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlserve.compiling import zig
from rlserve.compiling.names import checked_name
from rlserve.compiling.weights import measured, with_own_results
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
from rlserve_runtime.engines.select import open_native, open_verified
from rlserve_runtime.engines.signature import Signature
from rlserve_runtime.engines.verified import VerifiedPolicy
from rlserve_runtime.errors import InputError
from rlserve_runtime.format import reference
from rlserve_runtime.format.manifest import Manifest
from rlserve_runtime.format.noise import checked_counter
from rlserve_runtime.format.policy_file import MANIFEST_KEY, PolicyFile, Source, read_policy_file
from rlserve_runtime.support.messages import brief

TARGETS = ("c", "wasm", "library", "cuda")

_TARGETS_OF = {
    "weights": TARGETS[:3],
    "platform": ("library",),
    "fma": ("c", "library"),
    "arch": ("cuda",),
    "batch": ("cuda",),
}
_MOST_STACK_BYTES = 768 * 1024  # A thread has 1 MB on Windows.


@dataclass(frozen=True)
class Compiled:
    """The files that `compile` wrote, and the memory that they need. A CUDA kernel has no footprint.

    Attributes:
        drift: How far smaller weights moved the actions, as in the report of `check`.
    """

    files: list[Path]
    footprint: Footprint | None
    drift: dict[str, float]


def compile(
    file: Source,
    out: str | os.PathLike[str],
    *,
    target: str = "c",
    name: str | None = None,
    extras: Iterable[str] = (),
    fma: bool = False,
    platforms: Iterable[str] = (),
    weights: str = "float32",
    env: Any = None,
    drift: Mapping[str, Any] | None = None,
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
            Those that `out` already has are built again too.
        weights: "float16" or "int8" stores them smaller. The actions are then compared with the file's own.
        env, drift: The environment for that comparison, and its settings, as for `check`.
        arch, batch: For "cuda": the GPU's architecture ("sm_90"), and the size of the group (4096).

    Raises:
        InputError: An argument is wrong, or the compiler cannot take the policy, or smaller weights change its
            actions too much. Nothing is written.
        Error: The target's extra is missing.
    """
    platforms = [platforms] if isinstance(platforms, str) else list(dict.fromkeys(platforms))
    _require_among("target", [target], TARGETS)
    is_rounded = weights != "float32"
    for option, value in {
        "weights": is_rounded,
        "platform": platforms,
        "fma": fma,
        "arch": arch,
        "batch": batch,
    }.items():
        if value and target not in _TARGETS_OF[option]:
            choices = " or ".join(_TARGETS_OF[option])
            raise InputError(f"--{option} is only for the target {choices}. Change --target, or leave it out.")
    if (env is not None or drift) and not is_rounded:
        raise InputError("An environment, a recording or a bound is only for smaller weights. Add --weights.")
    if Path(out).is_file() or (Path(out).suffix in (".c", ".h", ".wasm") and not Path(out).is_dir()):
        raise InputError(f"{out} names a file, but the output is a folder. Name the files with --name.")
    _require_among("platform", platforms, zig.PLATFORMS)
    _require_among("arch", [arch := arch or "sm_90"], list(CARDS))
    policy, stem = read_policy_file(file), checked_name(name, file)
    if target == "library":  # An old library beside a new one would give players different policies.
        earlier = [each for each in zig.PLATFORMS if Path(out, each, zig.library_file(stem, each)).exists()]
        platforms = list(dict.fromkeys([*(platforms or [zig.this_platform()]), *earlier]))
        _require_among("platform", platforms, zig.PLATFORMS)
    if not isinstance(policy.content, bytes):
        raise InputError(f"{policy.name} is a SavedModel, and only ONNX can be compiled. Export it as ONNX.")
    options, footprint = resolve(policy.manifest, requested_options(False, None, None, extras)), None
    exact, moved = _verified(policy), {}
    steps = reference.decode(policy.manifest.reference, exact.types)
    if is_rounded:
        rounded = open_verified(policy, weights=weights)
        moved, steps = measured(exact, rounded, env, drift or {}), with_own_results(rounded, steps)
    try:
        if target == "cuda":
            rows = wanted_rows(CARDS[arch], checked_counter("batch", 4096 if batch is None else batch))
            contents = _for_cuda(policy.content, policy.manifest, options, stem, CARDS[arch], rows)
        else:
            files = render(policy.content, policy.manifest, steps, stem, options.extras, bool(fma), weights)
            if (stack := files.footprint.stack) > _MOST_STACK_BYTES and target != "wasm":  # Which has its own stack.
                raise UnsupportedError(f"a step would need {stack:,} bytes of stack, over {_MOST_STACK_BYTES:,}")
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
    return Compiled(list(written), footprint, moved)


def _verified(policy: PolicyFile) -> VerifiedPolicy:
    """Prefers the native engine, whose replay of the reference trajectory also checks the compiler's graph."""
    try:
        return open_native(policy, 1, verify=True, has_fallback=False)
    except UnsupportedError:
        return open_verified(policy, engine="onnxruntime")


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
