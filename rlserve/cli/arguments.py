"""Arguments that several commands take."""

import sys
from pathlib import Path
from typing import Annotated

import typer

PolicyPath = Annotated[Path, typer.Argument(metavar="FILE", help="An ONNX policy, or a SavedModel folder.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def find_local_modules() -> None:
    """Lets `--env module:Id` find a module in the current folder, as `python -m` would."""
    sys.path.append(str(Path.cwd()))
