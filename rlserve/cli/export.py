from pathlib import Path

import click

from rlserve.cli.arguments import PATH
from rlserve.cli.output import file_size, printable
from rlserve_exporters.destination import Format
from rlserve_runtime.format.policy_file import read_policy_file


@click.command("export")
@click.argument("run", metavar="RUN_OR_CHECKPOINT", type=PATH)
@click.option("--out", "-o", metavar="OUT", type=PATH, required=True, help="The file or folder to write.")
@click.option(
    "--format",
    type=click.Choice(["onnx", "savedmodel"], case_sensitive=False),
    default="onnx",
    help="One file (the default), or a folder.",
)
@click.option("--spec", metavar="FILE", type=PATH, help="Labels, units and the control period.")
@click.option("--best", is_flag=True, help="Take the best checkpoint, not the last.")
def command(run: Path, out: Path, format: Format, spec: Path | None, best: bool) -> None:
    """Turn a checkpoint into a policy file, verified against TensorFlow.

    \b
    Example:
      rlserve export models/ppo -o cartpole.onnx
    """
    from rlserve.exporting import export

    file = read_policy_file(export(run, out, spec, format=format, checkpoint="best" if best else None))
    step = file.manifest.source["step"]
    print(printable(f"Wrote {out} ({file_size(file.size)}): policy {file.manifest.id}, from step {step:,}."))
