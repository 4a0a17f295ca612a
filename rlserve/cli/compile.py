from typing import Annotated

import typer

from rlserve.cli.arguments import (
    OutFolder,
    PolicyPath,
)
from rlserve.cli.output import file_size, printable


def command(
    path: PolicyPath,
    out: OutFolder,
    target: Annotated[str, typer.Option(metavar="T", help="cuda: the kernel's source and cubin.")],
    name: Annotated[str | None, typer.Option(metavar="NAME", help="For the files. The default is FILE's name.")] = None,
    arch: Annotated[str, typer.Option(metavar="A", help="The card's architecture.")] = "sm_90",
    batch: Annotated[int, typer.Option(metavar="N", min=1, help="Agents in the group.")] = 4096,
    extras: Annotated[
        list[str] | None, typer.Option(metavar="X", help="An extra output to compute. May be repeated.")
    ] = None,
) -> None:
    """Write the CUDA kernel that runs a policy. It needs no GPU.

    \b
    Example:
      rlserve compile cartpole.onnx --target cuda --arch sm_90 -o kernel
    """
    from rlserve.compiling import compile

    for written in compile(path, out, target=target, name=name, arch=arch, batch=batch, extras=extras or ()):
        print(printable(f"Wrote {written} ({file_size(written.stat().st_size)})"))
