from pathlib import Path
from typing import Annotated

import typer

from rlserve.cli.output import printable
from rlserve_runtime.errors import IncompatibleModelError, InvalidModelError
from rlserve_runtime.policy import load


def command(
    paths: Annotated[list[Path], typer.Argument(metavar="FILE...", help="The policies to check.")],
) -> None:
    """Check that each policy is whole, and acts here as it did at export.

    \b
    Example:
      rlserve check cartpole.onnx
    """
    failed = False
    for path in paths:
        try:
            load(path)
        except (InvalidModelError, IncompatibleModelError) as error:
            print(printable(f"FAIL {error}"))
            failed = True
        else:
            print(printable(f"ok   {path}"))
    raise typer.Exit(int(failed))
