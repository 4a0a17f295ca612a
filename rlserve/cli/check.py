import sys
from pathlib import Path
from typing import Any

import click

from rlserve.cli.arguments import PATH, find_local_modules
from rlserve.cli.output import COULD_NOT_RUN, FOUND_A_FAULT, print_error
from rlserve_runtime.errors import Error, InputError


@click.command("check")
@click.argument("paths", metavar="FILE...", type=PATH, nargs=-1, required=True)
@click.option("--against", metavar="OLD_OR_CONTRACT", type=PATH, help="An older policy, or a contract.")
@click.option("--env", metavar="ID", help="A Gymnasium id that it must fit.")
@click.option("--device", metavar="D", default="cpu", help="A GPU that it must run on: cuda[:N] or webgpu.")
@click.option("--strict", is_flag=True, help="Fail on warnings too.")
@click.option("--waive", metavar="RULE=REASON", multiple=True, help="Accept a rule's findings. May be repeated.")
@click.option(
    "--format",
    type=click.Choice(["text", "json", "junit", "github"], case_sensitive=False),
    default="text",
    help="Of the report. The default is text.",
)
@click.option("--spec", metavar="FILE", type=PATH, help="The spec to export a checkpoint with.")
@click.option("--drift", is_flag=True, help="Compare its behaviour with the older policy's, as set below.")
@click.option("--observations", metavar="FILE.npz", type=PATH, help="Recorded observations to play.")
@click.option("--episodes", metavar="N", type=int, help="Episodes for each policy (20).")
@click.option("--seed", metavar="S", type=int, help="The first episode's seed (0).")
@click.option("--max-steps", metavar="N", type=int, help="Where to cut an episode off (10000).")
@click.option("--max-return-drop", metavar="X", type=float, help="As a share of the older return (0.05).")
@click.option("--min-agreement", metavar="X", type=float, help="The share of equal discrete actions.")
@click.option("--max-kl", metavar="X", type=float, help="The mean KL of discrete actions, in nats.")
@click.option("--max-distance", metavar="X", type=float, help="A continuous element's mean gap, over its range.")
def command(
    paths: tuple[Path, ...],
    against: Path | None,
    env: str | None,
    device: str,
    strict: bool,
    waive: tuple[str, ...],
    format: str,
    spec: Path | None,
    drift: bool,
    **drift_flags: Any,
) -> None:
    """Check that each policy is whole, replays here, and fits its caller.

    A FILE may also be a training run or a checkpoint. The exit status is 0 if all pass, 1 if one does
    not, and 2 if the check could not run.

    \b
    Example:
      rlserve check new.onnx --against contract.json
      rlserve check new.onnx --against old.onnx --drift --env CartPole-v1
    """
    from rlserve.checking.check import check
    from rlserve.cli import check_formats

    printers = {
        "text": check_formats.print_text,
        "json": check_formats.print_as_json,
        "junit": check_formats.print_junit,
        "github": check_formats.print_github,
    }
    settings = {key: value for key, value in drift_flags.items() if value is not None}
    if settings and not drift:
        raise InputError(f"--{next(iter(settings)).replace('_', '-')} has no effect without --drift. Add it.")
    waivers = {rule: reason for rule, _, reason in (each.partition("=") for each in waive)}
    if env:
        find_local_modules()
    options: dict[str, Any] = {"env": env, "strict": strict, "waivers": waivers, "spec": spec, "device": device}
    results, errors = [], []
    for path in paths:
        try:
            results.append(check(path, against, drift=drift and settings, **options))
        except Error as error:
            errors.append(str(error))
    if not (errors and all(results)):  # A partial report must not read as a pass.
        printers[format](results)
    for message in dict.fromkeys(errors):  # A fault of the contract or the flags comes up for every file.
        print_error(message)
    if errors:
        sys.exit(COULD_NOT_RUN)
    sys.exit(0 if all(results) else FOUND_A_FAULT)
