from pathlib import Path
from typing import Annotated, Any

import typer

from rlserve.cli.arguments import find_local_modules
from rlserve_runtime.errors import Error, InputError
from rlserve_runtime.schema import suggest

FOUND_A_FAULT = 1


def _drift_option(text: str, metavar: str = "X") -> Any:
    return typer.Option(metavar=metavar, help=f"With --drift: {text}")


def command(
    paths: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Policies, runs or checkpoints.")],
    against: Annotated[
        Path | None, typer.Option(metavar="OLD_OR_CONTRACT", help="An older policy, or a contract.")
    ] = None,
    env: Annotated[str | None, typer.Option(metavar="ID", help="A Gymnasium id that it must fit.")] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Fail on warnings too.")] = False,
    waive: Annotated[
        list[str] | None, typer.Option(metavar="RULE=REASON", help="Accept a rule's findings. May be repeated.")
    ] = None,
    format: Annotated[str, typer.Option(metavar="text|json|junit|github", help="How to report.")] = "text",
    spec: Annotated[Path | None, typer.Option(metavar="FILE", help="The spec to export a checkpoint with.")] = None,
    drift: Annotated[bool, typer.Option("--drift", help="Compare its behaviour with the older policy's.")] = False,
    observations: Annotated[Path | None, _drift_option("recorded observations to play.", "FILE.npz")] = None,
    episodes: Annotated[int | None, _drift_option("episodes for each policy (20).", "N")] = None,
    seed: Annotated[int | None, _drift_option("the first episode's seed (0).", "S")] = None,
    max_steps: Annotated[int | None, _drift_option("where to cut an episode off (10000).", "N")] = None,
    max_return_drop: Annotated[float | None, _drift_option("as a share of the older return (0.2).")] = None,
    min_agreement: Annotated[float | None, _drift_option("the share of equal discrete actions.")] = None,
    max_kl: Annotated[float | None, _drift_option("mean KL of discrete actions, in nats.")] = None,
    max_distance: Annotated[float | None, _drift_option("a continuous element's mean gap, over its range.")] = None,
) -> None:
    """Check that each policy is whole, replays here, and fits its caller.

    The exit status is 0 if all do, 1 if one does not, and 2 if the check could not run.

    \b
    Example:
      rlserve check new.onnx --against contract.json
      rlserve check new.onnx --against old.onnx --drift --env CartPole-v1
    """
    from rlserve.checking import check
    from rlserve.cli import reports

    printers = {
        "text": reports.print_text,
        "json": reports.print_as_json,
        "junit": reports.print_junit,
        "github": reports.print_github,
    }
    if format.lower() not in printers:
        raise InputError(f"There is no format named {format!r}. {suggest(format, printers)}")
    given = {"observations": observations, "episodes": episodes, "seed": seed, "max_steps": max_steps}
    limits = {
        "max_return_drop": max_return_drop,
        "min_agreement": min_agreement,
        "max_kl": max_kl,
        "max_distance": max_distance,
    }
    settings = {key: value for key, value in {**given, **limits}.items() if value is not None}
    if settings and not drift:
        raise InputError(f"--{next(iter(settings)).replace('_', '-')} has no effect without --drift. Add it.")
    waivers = {rule: reason for rule, _, reason in (each.partition("=") for each in waive or ())}
    if env:
        find_local_modules()
    results = []
    try:
        for path in paths:
            results.append(
                check(path, against, env=env, drift=drift and settings, strict=strict, waivers=waivers, spec=spec)
            )
    except Error:  # A file that cannot be checked does not hide the faults of those before it.
        if not all(results):
            printers[format.lower()](results)
        raise
    printers[format.lower()](results)
    raise typer.Exit(0 if all(results) else FOUND_A_FAULT)
