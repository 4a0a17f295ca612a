import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from rlserve.cli import completion, log_options
from rlserve.cli.arguments import (
    Deterministic,
    SamplingSetting,
    find_local_modules,
    path_argument,
    path_option,
    refuse_given,
)
from rlserve.cli.output import COULD_NOT_RUN, FOUND_A_FAULT, print_error
from rlserve_runtime.errors import Error, InputError


def command(
    context: typer.Context,
    paths: Annotated[list[Path], path_argument("FILE", "Policies, training runs or checkpoints.")],
    against: Annotated[Path | None, path_option("An older policy, or a contract.", metavar="OLD_OR_CONTRACT")] = None,
    env: Annotated[
        str | None,
        typer.Option(metavar="ID", help="A Gymnasium id that it must fit.", autocompletion=completion.environments),
    ] = None,
    robot: Annotated[Path | None, path_option("An MJCF or URDF file that it must walk on.", metavar="MODEL")] = None,
    device: Annotated[
        str,
        typer.Option(metavar="D", help="Where it must run: cuda, cuda:N or webgpu.", autocompletion=completion.devices),
    ] = "cpu",
    strict: Annotated[bool, typer.Option("--strict", help="Fail on warnings too.")] = False,
    waive: Annotated[
        list[str] | None,
        typer.Option(
            metavar="RULE=REASON", help="Accept a rule's findings. May be repeated.", autocompletion=completion.waivers
        ),
    ] = None,
    format: Annotated[
        Literal["text", "json", "junit", "github"], typer.Option(case_sensitive=False, help="The report's format.")
    ] = "text",
    spec: Annotated[Path | None, path_option("The spec to export a checkpoint with.")] = None,
    drift: Annotated[
        bool, typer.Option("--drift", help="Compare its behaviour with the older policy's, as set below.")
    ] = False,
    observations: Annotated[Path | None, path_option("Recorded observations to play.", metavar="FILE.npz")] = None,
    episodes: Annotated[int | None, typer.Option(metavar="N", help="Episodes for each policy (20).")] = None,
    seed: Annotated[int | None, typer.Option(metavar="S", help="The first episode's seed (0).")] = None,
    max_steps: Annotated[int | None, typer.Option(metavar="N", help="Where to cut an episode off (10000).")] = None,
    max_return_drop: Annotated[
        float | None, typer.Option(metavar="X", help="As a share of the older return (0.05).")
    ] = None,
    min_agreement: Annotated[
        float | None, typer.Option(metavar="X", help="The share of discrete actions that are equal.")
    ] = None,
    max_kl: Annotated[float | None, typer.Option(metavar="X", help="The mean KL of discrete actions, in nats.")] = None,
    max_distance: Annotated[
        float | None, typer.Option(metavar="X", help="The mean gap of a continuous action, over its range.")
    ] = None,
    logs: log_options.Logs = None,
    rewards: log_options.RewardFiles = None,
    id_column: log_options.IdColumn = None,
    reward_column: log_options.RewardColumn = "reward",
    decimal: log_options.Decimal = None,
    duplicates: log_options.Duplicates = None,
    missing_reward: log_options.MissingReward = None,
    deterministic: Deterministic = False,
    temperature: SamplingSetting = None,
    epsilon: SamplingSetting = None,
) -> None:
    """Check that a policy is undamaged, and fits the code that calls it.

    The exit status is 0 if every file passes, 1 if one fails, and 2 if the
    check could not run.

    \b
    Example:
      rlserve check new.onnx --against contract.json
      rlserve check new.onnx --against old.onnx --drift --env CartPole-v1
      rlserve check new.onnx --against old.onnx --robot g1.xml
      rlserve check new.onnx --against old.onnx --logs a.jsonl --rewards a.csv
    """
    from rlserve.checking.check import check
    from rlserve.cli import check_formats

    printers = {
        "text": check_formats.print_text,
        "json": check_formats.print_as_json,
        "junit": check_formats.print_junit,
        "github": check_formats.print_github,
    }
    drift_flags = {
        "observations": observations,
        "episodes": episodes,
        "seed": seed,
        "max_steps": max_steps,
        "max_return_drop": max_return_drop,
        "min_agreement": min_agreement,
        "max_kl": max_kl,
        "max_distance": max_distance,
    }
    settings = {key: value for key, value in drift_flags.items() if value is not None}
    if settings and not drift:
        raise InputError(f"--{next(iter(settings)).replace('_', '-')} has no effect without --drift. Add it.")
    waivers = {rule: reason for rule, _, reason in (each.partition("=") for each in waive or ())}
    if env:
        find_local_modules()
    options: dict[str, Any] = {"env": env, "strict": strict, "waivers": waivers, "spec": spec, "device": device}
    sampling = {"deterministic": deterministic, "temperature": temperature, "epsilon": epsilon}
    if source := log_options.rewards_of(
        context, logs, rewards, id_column, reward_column, decimal, duplicates, missing_reward
    ):
        columns = {"id_column": id_column, "reward_column": reward_column, "decimal": decimal}
        log_settings = {**columns, "duplicates": duplicates, "missing_reward": source.missing, **sampling}
        options |= {"logs": logs, "rewards": rewards, "log_settings": log_settings}
    else:
        refuse_given(context, sampling, "is for --logs")
    results, errors = [], []
    for path in paths:
        try:
            results.append(check(path, against, drift=drift and settings, robot=robot, **options))
        except Error as error:
            errors.append(str(error))
    if not (errors and all(results)):  # A partial report must not read as a pass.
        printers[format](results)
    for message in dict.fromkeys(errors):  # An error in the contract or the flags repeats for every file.
        print_error(message)
    if errors:
        sys.exit(COULD_NOT_RUN)
    sys.exit(0 if all(results) else FOUND_A_FAULT)
