from typing import Annotated

import typer

from rlserve.cli.arguments import OutFolder, PolicyPath
from rlserve.cli.output import file_size, printable


def command(
    path: PolicyPath,
    out: OutFolder,
    target: Annotated[str, typer.Option(metavar="T", help="c, wasm, library (with a C# class) or cuda.")] = "c",
    name: Annotated[
        str | None, typer.Option(metavar="NAME", help="For the files and functions. The default is FILE's.")
    ] = None,
    extras: Annotated[
        list[str] | None, typer.Option(metavar="X", help="An extra output to compute. May be repeated.")
    ] = None,
    fma: Annotated[bool, typer.Option("--fma", help="Be faster, but lose the same bits on every processor.")] = False,
    platform: Annotated[
        list[str] | None,
        typer.Option(
            metavar="P", help="For a library: linux, windows or macos, with -x86_64 or -arm64. May be repeated."
        ),
    ] = None,
    arch: Annotated[str | None, typer.Option(metavar="A", help="For cuda: the card's architecture (sm_90).")] = None,
    batch: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="For cuda: the agents in the group (4096).")
    ] = None,
) -> None:
    """Compile a policy to C, WebAssembly, a library or a CUDA kernel.

    \b
    Examples:
      rlserve compile walker.onnx -o src
      rlserve compile walker.onnx -o public --target wasm
      rlserve compile walker.onnx -o Plugins --target library --platform windows-x86_64
    """
    from rlserve.compiling import compile

    options = {"extras": extras or (), "platforms": platform or ()}
    compiled = compile(path, out, target=target, name=name, fma=fma, arch=arch, batch=batch, **options)
    for written in compiled.files:
        print(printable(f"Wrote {written} ({file_size(written.stat().st_size)})"))
    if target == "c" and (needs := compiled.footprint):
        ram = f"{needs.stack:,} bytes of stack, and {needs.agent:,} for each agent"
        print(f"Flash: about {file_size(needs.flash)}. RAM: {ram}.")
