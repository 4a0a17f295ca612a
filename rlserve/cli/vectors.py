from pathlib import Path

import click

from rlserve.cli.arguments import PATH, policy_path
from rlserve.cli.output import file_size, printable


@click.command("vectors", context_settings={"show_default": True})
@policy_path
@click.option("--out", "-o", metavar="DIR", type=PATH, required=True, help="The folder to write to.")
@click.option("--steps", metavar="N", type=click.IntRange(1), default=100, help="Decisions for each agent.")
@click.option("--seed", metavar="S", type=int, default=0, help="For the observations and the noise.")
def command(path: Path, out: Path, steps: int, seed: int) -> None:
    """Write inputs and expected results as JSON, for a host in any language to test itself on.

    \b
    Example:
      rlserve vectors cartpole.onnx -o vectors
    """
    from rlserve.vectors import write_vectors

    for written in write_vectors(path, out, steps=steps, seed=seed):
        print(printable(f"Wrote {written} ({file_size(written.stat().st_size)})"))
