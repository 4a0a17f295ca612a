"""`rlserve.compile`: compiles a policy to source code and a binary."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from rlserve_exporters import atomic
from rlserve_exporters.destination import require_same_kind
from rlserve_runtime.compiler import UnsupportedError
from rlserve_runtime.compiler.pipeline import Compiler
from rlserve_runtime.compiler.targets.cuda import render
from rlserve_runtime.compiler.targets.cuda_tiles import CARDS, wanted_rows
from rlserve_runtime.engines.gpu.discovery import require_cuda_bindings
from rlserve_runtime.engines.options import requested_options, resolve
from rlserve_runtime.engines.signature import Signature
from rlserve_runtime.errors import InputError
from rlserve_runtime.format.noise import checked_counter
from rlserve_runtime.format.policy_file import Source, read_policy_file
from rlserve_runtime.support.messages import brief

TARGETS = ("cuda",)


def compile(
    file: Source,
    out: str | os.PathLike[str],
    *,
    target: str,
    name: str | None = None,
    arch: str = "sm_90",
    batch: int = 4096,
    extras: Iterable[str] = (),
) -> list[Path]:
    """Writes the kernel that `load(device="cuda")` runs, as `NAME.cu` and `NAME.cubin`. It needs no GPU.

    The kernel is for a group that uses the manifest's default temperature and epsilon, and only the required masks.

    Args:
        file: An ONNX policy's path or bytes.
        out: The folder to write to.
        target: "cuda".
        name: An identifier. The default is the file's stem, converted to an identifier.
        arch: The GPU's architecture.
        batch: The size of the group, which decides how many rows a block takes.
        extras: Names from the manifest's `extras` that the kernel also computes.

    Returns:
        The files that were written.

    Raises:
        InputError: An argument is wrong, or the compiler cannot take the policy.
        DeviceError: The [cuda] extra is missing.
    """
    for what, value, choices in (("target", target, TARGETS), ("arch", arch, tuple(CARDS))):
        if value not in choices:
            raise InputError(f"{what} cannot be {brief(value)}. Choose from: {', '.join(choices)}.")
    policy, card = read_policy_file(file), CARDS[arch]
    stem = _identifier(Path(file).stem if isinstance(file, str | os.PathLike) else "policy") if name is None else name
    if not isinstance(stem, str) or stem != _identifier(stem):
        raise InputError(f"name is {brief(name)}, but must be an identifier, such as {_identifier(str(name))!r}.")
    if not isinstance(policy.content, bytes):
        raise InputError(f"{policy.name} is a SavedModel, and only ONNX can be compiled. Export it as ONNX.")
    manifest, most_rows = policy.manifest, wanted_rows(card, checked_counter("batch", batch))
    options = resolve(manifest, requested_options(False, None, None, extras))
    try:
        fixed, outputs = Signature(manifest).usual(options), [*manifest.outputs, *options.extras]
        source = render(Compiler(policy.content, manifest).graph(dict(fixed), outputs), card, most_rows).text
    except UnsupportedError as reason:
        raise InputError(f"{policy.name} cannot be compiled: {reason}. onnxruntime can still run it.") from None

    require_cuda_bindings()
    from rlserve_runtime.engines.gpu.fused import nvrtc

    written = {Path(out, f"{stem}.cu"): source.encode(), Path(out, f"{stem}.cubin"): nvrtc.build(source, arch)[0]}
    for path, opening in zip(written, (b"/* Written by rlserve.", b"\x7fELF"), strict=True):
        require_same_kind(path, opening)
    for path, data in written.items():
        atomic.write_bytes(path, data)
    return list(written)


def _identifier(text: str) -> str:
    return re.sub(r"^(?![A-Za-z_])", "policy_", re.sub(r"[^A-Za-z0-9_]", "_", text))
