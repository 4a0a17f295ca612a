"""Arguments that several commands take."""

import sys
from pathlib import Path

import click

PATH = click.Path(path_type=Path, readable=False)  # The code that opens a path has the better message.

policy_path = click.argument("path", metavar="FILE", type=PATH)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
ray_address = click.option("--ray", metavar="ADDRESS", help="Run on this Ray cluster, or on a `local` one.")


def find_local_modules() -> None:
    """Lets `--env module:Id` find a module in the current folder, as `python -m` would."""
    sys.path.append(str(Path.cwd()))
