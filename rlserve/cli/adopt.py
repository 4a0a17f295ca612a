from pathlib import Path

import click

from rlserve.cli.arguments import PATH
from rlserve.cli.output import file_size, printable
from rlserve_runtime.errors import InputError
from rlserve_runtime.format.policy_file import read_policy_file

_DEVICES = {"cuda": "CUDA", "webgpu": "WebGPU"}


@click.command("adopt")
@click.argument("theirs", type=PATH)
@click.option("--out", "-o", metavar="OUT", type=PATH, help="The policy file to write.")
@click.option("--spec", metavar="FILE", type=PATH, help="What the file itself does not say.")
@click.option("--print-spec", is_flag=True, help="Print a spec to start from, and write nothing.")
def command(theirs: Path, out: Path | None, spec: Path | None, print_spec: bool) -> None:
    """Turn another tool's policy into a policy file, verified against the original.

    THEIRS is an ONNX file, a SavedModel or a K-Scale archive. Files from ML-Agents, Isaac Lab, mjlab, MuJoCo
    Playground, TF-Agents and Tensorforce need no spec. For any other, a draft of one is printed.

    \b
    Example:
      rlserve adopt 3DBall.onnx -o ball.onnx
    """
    if print_spec == (out is not None) or (print_spec and spec):
        raise click.UsageError("Give either -o with the file to write, or --print-spec alone.")
    from rlserve.adopting import adopt
    from rlserve_exporters.adoption.pipeline import draft
    from rlserve_exporters.adoption.read.by_kind import read_original
    from rlserve_exporters.adoption.spec.draft import SpecNeeded

    if out is None:
        print(draft(read_original(theirs)), end="")
        return
    try:
        adoption = adopt(theirs, out, spec)
    except SpecNeeded as error:
        print(error.draft, end="", flush=True)
        raise InputError(f"{error.reason} Save the one printed, answer each TODO, and pass it with --spec.") from None
    file = read_policy_file(adoption.path)
    origin = f", from {adoption.family}" if adoption.family else ""
    lines = [f"Wrote {out} ({file_size(file.size)}): policy {file.manifest.id}{origin}. It acts as the original does."]
    lines += [f"  {change}" for change in adoption.changes]
    if whole := [_DEVICES[kind] for kind, ops in adoption.off_gpu.items() if not ops]:
        lines.append(f"It can run wholly on a GPU, with {' or '.join(whole)}.")
    for kind, ops in adoption.off_gpu.items():
        if ops:
            lines.append(f"It may not run wholly on {_DEVICES[kind]}, which is not known to have: {', '.join(ops)}.")
    print("\n".join(map(printable, lines)))
