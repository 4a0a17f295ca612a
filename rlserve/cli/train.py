import sys
import tomllib
from pathlib import Path
from typing import Any

import click

from rlserve.cli.arguments import PATH, find_local_modules
from rlserve.cli.output import printable
from rlserve_runtime.errors import InputError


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
def command(
    algorithm: str,
    env: str | None,
    run_id: str | None,
    config: Path | None,
    settings: tuple[str, ...],
    resume: bool,
    force: bool,
    dir: Path,
    **flags: int | None,
) -> None:
    """Train a policy into models/RUN_ID.

    \b
    Example:
      rlserve train ppo --env CartPole-v1 --set memory=lstm --set hidden=[128,128]
    """
    from rlserve.training.config import config_class, merged, read_settings
    from rlserve.training.interrupts import Stopped
    from rlserve.training.run_folder import checkpoints
    from rlserve.training.start import train

    given = {key: value for key, value in flags.items() if value is not None}
    chosen = merged(read_settings(config), *map(_setting, settings), given)
    folder = dir / "models" / (config_class(algorithm).algorithm if run_id is None else run_id)
    before = checkpoints(folder) if resume else None
    find_local_modules()
    try:
        train(algorithm, env, config=chosen, run_id=run_id, dir=dir, resume=resume, force=force)
    except Stopped:
        print("Stopped and saved. Go on with --resume.", file=sys.stderr)
    if checkpoints(folder) == before:
        print("The run has taken all its steps. To go further, raise --steps.", file=sys.stderr)
    print(printable(f"{folder} is at step {max(checkpoints(folder)):,}."))


def _setting(text: str) -> dict[str, Any]:
    """`a.b=1` as `{"a": {"b": 1}}`. The value is TOML, except that a word needs no quotes."""
    key, equals, raw = (part.strip() for part in text.partition("="))
    if not (key and equals):
        raise InputError(f"--set takes KEY=VALUE, as in --set memory=lstm, but got {text!r}.")
    try:
        value = tomllib.loads(f"value = {raw.lower() if raw in ('True', 'False') else raw}")["value"]
    except tomllib.TOMLDecodeError:
        value = raw
    for part in reversed(key.split(".")):
        value = {part: value}
    return dict(value)
