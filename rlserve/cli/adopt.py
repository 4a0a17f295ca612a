from pathlib import Path
from typing import Annotated, Any

import typer

from rlserve.cli.arguments import (
    path_argument,
    path_option,
)
from rlserve.cli.output import file_size
from rlserve_runtime.errors import InputError
from rlserve_runtime.format.policy_file import read_policy_file
from rlserve_runtime.support.messages import printable

_DEVICES = {"cuda": "CUDA", "webgpu": "WebGPU"}


def command(
    context: typer.Context,
    theirs: Annotated[Path, path_argument("THEIRS", "An ONNX file, a checkpoint, or a trainer's folder.")],
    out: Annotated[Path | None, path_option("The policy file to write.", "--out", "-o", metavar="OUT")] = None,
    spec: Annotated[Path | None, path_option("What the file itself does not say.")] = None,
    config: Annotated[Path | None, path_option("The trainer's own YAML. In a folder, it is found by itself.")] = None,
    robot: Annotated[
        Path | None, path_option("An MJCF or URDF file, for joints' order and ranges.", metavar="MODEL")
    ] = None,
    encoder: Annotated[Path | None, path_option("An ONNX file whose output the network takes.")] = None,
    activation: Annotated[
        str | None, typer.Option(metavar="NAME[,LAST]", help="For a checkpoint of bare weights, such as elu.")
    ] = None,
    vec_normalize: Annotated[Path | None, path_option("A .zip's VecNormalize file, if it is not beside it.")] = None,
    trust: Annotated[bool, typer.Option("--trust", help="Load a TorchScript file, which runs its code.")] = False,
    print_spec: Annotated[bool, typer.Option("--print-spec", help="Print a draft spec, and write nothing.")] = False,
) -> None:
    """Turn another tool's policy into a policy file.

    Most files from Stable-Baselines3, rsl_rl, rl_games, skrl, ML-Agents, Isaac
    Lab, mjlab, MuJoCo Playground, TF-Agents and Tensorforce need no spec, and
    nor does a robot's folder with its config. For any other file, a draft spec
    is printed. The result is verified against the original.

    \b
    Example:
      rlserve adopt 3DBall.onnx -o ball.onnx
      rlserve adopt model_1500.pt --activation elu -o walk.onnx
      rlserve adopt logs/g1_velocity/ --robot g1.xml -o walk.onnx
    """
    if print_spec == (out is not None):
        context.fail("Give either -o with the file to write, or --print-spec.")
    from rlserve.adopting import adopt, read_sources
    from rlserve_exporters.adoption.pipeline import draft
    from rlserve_exporters.adoption.spec.draft import SpecNeeded

    options: dict[str, Any] = {"config": config, "robot": robot, "encoder": encoder, "trust": trust}
    options |= {"activation": activation, "vec_normalize": vec_normalize}
    if out is None:
        print(draft(*read_sources(theirs, spec, **options)), end="")
        return
    try:
        adoption = adopt(theirs, out, spec, **options)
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
