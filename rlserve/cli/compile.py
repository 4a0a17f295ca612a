from pathlib import Path

import click

from rlserve.cli.arguments import PATH, policy_path
from rlserve.cli.output import file_size, printable


@click.command("compile", context_settings={"show_default": True})
@policy_path
@click.option("--out", "-o", metavar="DIR", type=PATH, required=True, help="The folder to write to.")
@click.option("--target", metavar="T", required=True, help="cuda: the kernel's source and cubin.")
@click.option("--name", metavar="NAME", help="Of the files. The default is FILE's own.")
@click.option("--arch", metavar="A", default="sm_90", help="The card's architecture.")
@click.option("--batch", metavar="N", type=click.IntRange(1), default=4096, help="Agents in the group.")
@click.option("--extras", metavar="X", multiple=True, help="An extra output to compute. May be repeated.")
def command(
    path: Path, out: Path, target: str, name: str | None, arch: str, batch: int, extras: tuple[str, ...]
) -> None:
    """Write the CUDA kernel that runs a policy, to read and profile. It needs no GPU.

    \b
    Example:
      rlserve compile cartpole.onnx --target cuda --arch sm_90 -o kernel
    """
    from rlserve.compiling import compile

    for written in compile(path, out, target=target, name=name, arch=arch, batch=batch, extras=extras):
        print(printable(f"Wrote {written} ({file_size(written.stat().st_size)})"))
