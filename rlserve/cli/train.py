import sys
from pathlib import Path
from typing import Any

import click

from rlserve.cli.arguments import PATH, find_local_modules, ray_address
from rlserve.cli.log_options import log_options, refuse_given, take_rewards
from rlserve.cli.output import printable
from rlserve_runtime.errors import InputError
from rlserve_runtime.support.config_files import parse_toml


@click.command("train")
@click.argument("algorithm", metavar="ppo|dqn|bandit")
@click.option("--env", metavar="ID", help="A Gymnasium id, or module:Id.")
@click.option("--steps", metavar="N", type=int, help="Environment steps in the whole run.")
@click.option("--seed", metavar="S", type=int, help="The default is 0.")
@click.option("--run-id", metavar="ID", help="The default is the algorithm's name.")
@click.option("--config", metavar="FILE", type=PATH, help="Settings, as TOML or JSON.")
@click.option("--set", "settings", metavar="KEY=VALUE", multiple=True, help="One setting. May be repeated.")
@click.option("--save-freq", metavar="N", type=int, help="Steps between checkpoints, and statistics with them.")
@click.option("--summary-freq", metavar="N", type=int, help="Steps between further statistics.")
@click.option("--resume", is_flag=True, help="Go on from the last checkpoint.")
@click.option("--force", is_flag=True, help="Replace a run that has this id.")
@click.option("--dir", metavar="FOLDER", type=PATH, default=".", help="Where models/ and summaries/ go.")
@ray_address
@log_options
@click.option("--like", metavar="FILE", type=PATH, help="With --logs: the policy whose spaces to keep.")
def command(
    algorithm: str,
    env: str | None,
    run_id: str | None,
    config: Path | None,
    settings: tuple[str, ...],
    resume: bool,
    force: bool,
    dir: Path,
    ray: str | None,
    like: Path | None,
    **flags: Any,
) -> None:
    """Train a policy into models/RUN_ID.

    \b
    Example:
      rlserve train ppo --env CartPole-v1 --set memory=lstm --set 'hidden=[128,128]'
      rlserve train bandit --logs decisions.jsonl --rewards rewards.csv
    """
    from rlserve.training.checkpoints.run_folder import checkpoints
    from rlserve.training.config import config_class, merged, read_settings
    from rlserve.training.monitoring.interrupts import Stopped
    from rlserve.training.train import Place, train, train_from_logs

    rewards, logs = take_rewards(flags), flags.pop("logs")
    given = {key: value for key, value in flags.items() if value is not None}
    chosen = merged(read_settings(config), *map(_setting, settings), given)
    folder = Place.of(algorithm, run_id, dir, resume, force).folder
    before = checkpoints(folder) if resume else None
    find_local_modules()
    try:
        if rewards is None:
            refuse_given(["like"], "is for --logs")
            train(algorithm, env, config=chosen, run_id=run_id, dir=dir, resume=resume, force=force, ray=ray)
        elif config_class(algorithm).algorithm != "bandit":
            raise InputError(f"{algorithm} learns from whole episodes, so it needs --env. Only bandit takes --logs.")
        else:
            refuse_given(["ray"], "spreads environments, and --logs steps none")
            chosen |= {"env": env} if env else {}
            lines = train_from_logs(
                logs, rewards, chosen, like=like, run_id=run_id, dir=dir, resume=resume, force=force
            )
            print(*map(printable, lines), sep="\n", file=sys.stderr)
    except Stopped as stop:
        step = max(checkpoints(folder), default=0)
        print(printable(f"Stopped. {folder} is at step {step:,}. Go on with --resume."), file=sys.stderr)
        sys.exit(stop.status)
    if checkpoints(folder) == before and rewards is None:
        print("The run has taken all its steps. To go further, raise --steps.", file=sys.stderr)
    print(printable(f"{folder} is at step {max(checkpoints(folder)):,}."))


def _setting(text: str) -> dict[str, Any]:
    """`a.b=1` as `{"a": {"b": 1}}`. The value is TOML, except that a word needs no quotes."""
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
