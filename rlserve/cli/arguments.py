"""Arguments and options that several commands take."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from rlserve_runtime.errors import InputError


def path_option(help: str, *names: str, metavar: str = "FILE") -> Any:
    """Returns a path option that Typer does not check, since the code that opens the path gives a better message."""
    return typer.Option(*names, metavar=metavar, help=help, readable=False)


def path_argument(metavar: str, help: str) -> Any:
    return typer.Argument(metavar=metavar, help=help, readable=False)


PolicyPath = Annotated[Path, path_argument("FILE", "A policy: an ONNX file, or a SavedModel's folder.")]
OutFolder = Annotated[Path, path_option("The folder to write to.", "--out", "-o", metavar="DIR")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
RayAddress = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on this Ray cluster, or on a local one.")]
Deterministic = Annotated[bool, typer.Option("--deterministic", help="Do not sample: temperature 0 and epsilon 0.")]
SamplingSetting = Annotated[float | None, typer.Option(metavar="X", help="Overrides the policy's default.")]


def refuse_given(context: typer.Context, names: Iterable[str], reason: str) -> None:
    """Raises `InputError` if any of these options was typed, even with its default value."""
    for name in names:
        if (source := context.get_parameter_source(name)) and source.name == "COMMANDLINE":
            raise InputError(f"--{name.replace('_', '-')} {reason}. Leave it out.")


def find_local_modules() -> None:
    """Lets `--env module:Id` find a module in the current folder, as `python -m` would."""
    sys.path.append(str(Path.cwd()))
