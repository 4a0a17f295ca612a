from pathlib import Path
from typing import Annotated

import typer

from rlserve.cli.arguments import (
    path_argument,
    path_option,
)
from rlserve.cli.output import file_size
from rlserve_exporters.destination import Format
from rlserve_runtime.format.policy_file import read_policy_file
from rlserve_runtime.support.messages import printable


def command(
    run: Annotated[Path, path_argument("RUN_OR_CHECKPOINT", "A run's folder, a checkpoint, or a .keras file.")],
    out: Annotated[Path, path_option("The file or folder to write.", "--out", "-o", metavar="OUT")],
    format: Annotated[Format, typer.Option(case_sensitive=False, help="One file, or a folder.")] = "onnx",
    spec: Annotated[Path | None, path_option("Labels, units and the control period.")] = None,
    best: Annotated[bool, typer.Option("--best", help="Take the best checkpoint, not the last.")] = False,
    unwrap: Annotated[bool, typer.Option("--unwrap", help="Fold Gymnasium's standard wrappers into the file.")] = False,
) -> None:
    """Turn a checkpoint into a policy file, verified against TensorFlow.

    \b
    Example:
      rlserve export models/ppo -o cartpole.onnx
    """
    from rlserve.exporting import export

    file = read_policy_file(export(run, out, spec, format=format, checkpoint="best" if best else None, unwrap=unwrap))
    origin = f", from step {file.manifest.source['step']:,}" if "step" in file.manifest.source else ""
    print(printable(f"Wrote {out} ({file_size(file.size)}): policy {file.manifest.id}{origin}."))
