from typing import Annotated

import typer

from rlserve.cli.arguments import (
    OutFolder,
    PolicyPath,
)
from rlserve.cli.output import file_size
from rlserve_runtime.support.messages import printable


def command(
    path: PolicyPath,
    out: OutFolder,
    steps: Annotated[int, typer.Option(metavar="N", min=1, help="Decisions for each agent.")] = 100,
    seed: Annotated[int, typer.Option(metavar="S", help="For the observations and the noise.")] = 0,
) -> None:
    """Write test cases as JSON, for a host in any language.

    \b
    Example:
      rlserve vectors cartpole.onnx -o vectors
    """
    from rlserve.vectors import write_vectors

    for written in write_vectors(path, out, steps=steps, seed=seed):
        print(printable(f"Wrote {written} ({file_size(written.stat().st_size)})"))
