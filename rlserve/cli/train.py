import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from rlserve.cli import completion, log_options
from rlserve.cli.arguments import RayAddress, find_local_modules, path_option, refuse_given
from rlserve_runtime.errors import InputError
from rlserve_runtime.support.config_files import parse_toml
from rlserve_runtime.support.messages import printable


def command(
    context: typer.Context,
    algorithm: Annotated[
        str, typer.Argument(metavar="ppo|sac|dqn|bandit", help="The algorithm.", autocompletion=completion.algorithms)
    ],
    env: Annotated[
        str | None,
        typer.Option(metavar="ID", help="A Gymnasium id, or module:Id.", autocompletion=completion.environments),
    ] = None,
    steps: Annotated[int | None, typer.Option(metavar="N", help="Environment steps in the whole run.")] = None,
    seed: Annotated[int | None, typer.Option(metavar="S", help="The default is 0.")] = None,
    run_id: Annotated[str | None, typer.Option(metavar="ID", help="The default is the algorithm's name.")] = None,
    config: Annotated[Path | None, path_option("Settings, as TOML or JSON.")] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="KEY=VALUE", help="One setting. May be repeated.", autocompletion=completion.settings
        ),
    ] = None,
    save_freq: Annotated[int | None, typer.Option(metavar="N", help="Steps between checkpoints.")] = None,
    summary_freq: Annotated[int | None, typer.Option(metavar="N", help="Steps between statistics.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue from the last checkpoint.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Replace a run that has this id.")] = False,
    dir: Annotated[Path, path_option("Where models/ and summaries/ go.", metavar="FOLDER")] = Path(),
    ray: RayAddress = None,
    logs: log_options.Logs = None,
    rewards: log_options.RewardFiles = None,
    id_column: log_options.IdColumn = None,
    reward_column: log_options.RewardColumn = "reward",
    decimal: log_options.Decimal = None,
    duplicates: log_options.Duplicates = None,
    missing_reward: log_options.MissingReward = None,
    like: Annotated[Path | None, path_option("The policy whose spaces to keep.")] = None,
) -> None:
    """Train a policy into models/RUN_ID.

    \b
    Example:
      rlserve train ppo --env CartPole-v1 --set memory=lstm --set hidden=128
      rlserve train bandit --logs decisions.jsonl --rewards rewards.csv
    """
    from rlserve.training.checkpoints.run_folder import checkpoints
    from rlserve.training.config import config_class, merged, read_settings
    from rlserve.training.monitoring.interrupts import Stopped
    from rlserve.training.train import Place, train, train_from_logs

    source = log_options.rewards_of(
        context, logs, rewards, id_column, reward_column, decimal, duplicates, missing_reward
    )
    flags = {"steps": steps, "seed": seed, "save_freq": save_freq, "summary_freq": summary_freq}
    given = {key: value for key, value in flags.items() if value is not None}
    chosen = merged(read_settings(config), *map(_setting, settings or ()), given)
    folder = Place.of(algorithm, run_id, dir, resume, force).folder
    before = checkpoints(folder) if resume else None
    find_local_modules()
    try:
        if not (logs and source):
            refuse_given(context, ["like"], "is for --logs")
            train(algorithm, env, config=chosen, run_id=run_id, dir=dir, resume=resume, force=force, ray=ray)
        elif config_class(algorithm).algorithm != "bandit":
            raise InputError(f"{algorithm} learns from whole episodes, so it needs --env. Only bandit takes --logs.")
        else:
            refuse_given(context, ["ray"], "distributes environments, and --logs uses none")
            chosen |= {"env": env} if env else {}
            lines = train_from_logs(logs, source, chosen, like=like, run_id=run_id, dir=dir, resume=resume, force=force)
            print(*map(printable, lines), sep="\n", file=sys.stderr)
    except Stopped as stop:
        step = max(checkpoints(folder), default=0)
        print(printable(f"Stopped. {folder} is at step {step:,}. Go on with --resume."), file=sys.stderr)
        sys.exit(stop.status)
    if checkpoints(folder) == before and not logs:
        print("The run has taken all its steps. To go further, raise --steps.", file=sys.stderr)
    print(printable(f"{folder} is at step {max(checkpoints(folder)):,}."))


def _setting(text: str) -> dict[str, Any]:
    """Parses `a.b=1` as `{"a": {"b": 1}}`. The value is TOML, except that a word needs no quotes."""
    key, equals, raw = (part.strip() for part in text.partition("="))
    if not (key and equals):
        raise InputError(f"--set takes KEY=VALUE, as in --set memory=lstm, but got {text!r}.")
    try:
        value = parse_toml(f"value = {raw.lower() if raw in ('True', 'False') else raw}")["value"]
    except (ValueError, RecursionError):
        value = raw
    for part in reversed(key.split(".")):
        value = {part: value}
    return dict(value)
