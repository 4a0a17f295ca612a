from pathlib import Path
from typing import Annotated, Any

import typer

from rlserve.cli.output import file_size, printable
from rlserve_runtime.policy_file import read_policy_file


def command(
    run: Annotated[Path, typer.Argument(metavar="RUN_OR_CHECKPOINT", help="Such as models/ppo.")],
    out: Annotated[Path, typer.Option("--out", "-o", metavar="OUT", help="The file or folder to write.")],
    format: Annotated[str, typer.Option(metavar="onnx|savedmodel", help="One file, or a folder.")] = "onnx",
    spec: Annotated[Path | None, typer.Option(metavar="FILE", help="Labels, units, control period.")] = None,
    best: Annotated[bool, typer.Option("--best", help="Take the best checkpoint, not the last.")] = False,
) -> None:
    """Turn a checkpoint into a policy file, proved against TensorFlow.

    \b
    Example:
      rlserve export models/ppo -o cartpole.onnx
    """
    from rlserve.exporting import export

    chosen: Any = format.lower()
    file = read_policy_file(export(run, out, spec, format=chosen, checkpoint="best" if best else None))
    step = file.manifest.source["step"]
    print(printable(f"Wrote {out} ({file_size(file.size)}): policy {file.manifest.id}, from step {step:,}."))
