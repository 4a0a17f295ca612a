from pathlib import Path
from typing import Annotated, Any

import typer

from rlserve.cli import completion
from rlserve.cli.arguments import OutFolder, PolicyPath, find_local_modules, path_option
from rlserve.cli.output import file_size
from rlserve_runtime.support.messages import printable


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
    weights: Annotated[str, typer.Option(metavar="W", help="float32, or the smaller float16 or int8.")] = "float32",
    observations: Annotated[
        Path | None, path_option("A recording, on which to measure smaller weights.", metavar="FILE.npz")
    ] = None,
    env: Annotated[
        str | None,
        typer.Option(metavar="ID", help="A Gymnasium id, likewise.", autocompletion=completion.environments),
    ] = None,
    min_agreement: Annotated[
        float | None, typer.Option(metavar="X", help="The share of discrete actions that must stay (0.95).")
    ] = None,
    max_distance: Annotated[
        float | None, typer.Option(metavar="X", help="How far an action may move, as a share of its range (0.01).")
    ] = None,
    arch: Annotated[str | None, typer.Option(metavar="A", help="For cuda: the card's architecture (sm_90).")] = None,
    batch: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="For cuda: the agents in the group (4096).")
    ] = None,
) -> None:
    """Compile a policy to C, WebAssembly, a library or a CUDA kernel.

    \b
    Example:
      rlserve compile walker.onnx -o src
      rlserve compile walker.onnx -o public --target wasm
      rlserve compile walker.onnx -o Plugins --target library --platform windows-x86_64
    """
    from rlserve.compiling import compile

    if env:
        find_local_modules()
    settings = {"observations": observations, "min_agreement": min_agreement, "max_distance": max_distance}
    options: dict[str, Any] = {"extras": extras or (), "platforms": platform or (), "weights": weights, "env": env}
    options["drift"] = {key: value for key, value in settings.items() if value is not None}
    compiled = compile(path, out, target=target, name=name, fma=fma, arch=arch, batch=batch, **options)
    for written in compiled.files:
        print(printable(f"Wrote {written} ({file_size(written.stat().st_size)})"))
    if target == "c" and (needs := compiled.footprint):
        ram = f"{needs.stack:,} bytes of stack, and {needs.agent:,} for each agent"
        print(f"Flash: about {file_size(needs.flash)}. RAM: {ram}.")
    if compiled.drift:
        print(_moved(compiled.drift, weights, printable(str(observations or env or "made-up observations"))))


def _moved(drift: dict[str, float], weights: str, origin: str) -> str:
    lines = [f"With {weights} weights, over {drift['steps']:,} steps of {origin}:"]
    if "agreement" in drift:
        lines.append(f"{drift['agreement']:.1%} of the discrete actions are the same.")
    if "distance" in drift:
        lines.append(f"No continuous action moves by more than {drift['distance']:.3%} of its range, on average.")
    if "new_return" in drift:
        lines.append(f"The mean return goes from {drift['old_return']:.6g} to {drift['new_return']:.6g}.")
    return "\n  ".join(lines)
