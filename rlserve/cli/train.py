import sys
import tomllib
from pathlib import Path
from typing import Annotated, Any

import typer

from rlserve.cli.arguments import find_local_modules
from rlserve.cli.output import printable
from rlserve_runtime.errors import InputError


def command(
    algorithm: Annotated[str, typer.Argument(help="ppo, dqn or bandit.")],
    env: Annotated[str | None, typer.Option(metavar="ID", help="A Gymnasium id, or module:Id.")] = None,
    steps: Annotated[int | None, typer.Option(metavar="N", help="Environment steps in the whole run.")] = None,
    seed: Annotated[int | None, typer.Option(metavar="S", help="The default is 0.")] = None,
    run_id: Annotated[str | None, typer.Option(metavar="ID", help="The default is the algorithm's name.")] = None,
    config: Annotated[Path | None, typer.Option(metavar="FILE", help="Settings, as TOML or JSON.")] = None,
    settings: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="One setting. May be repeated.")
    ] = None,
    save_freq: Annotated[
        int | None, typer.Option(metavar="N", help="Steps between checkpoints, and statistics with them.")
    ] = None,
    summary_freq: Annotated[int | None, typer.Option(metavar="N", help="Steps between statistics.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on from the last checkpoint.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Replace a run that has this id.")] = False,
    dir: Annotated[Path, typer.Option(metavar="FOLDER", help="Where models/ and summaries/ go.")] = Path(),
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

    flags = {"steps": steps, "seed": seed, "save_freq": save_freq, "summary_freq": summary_freq}
    given = {key: value for key, value in flags.items() if value is not None}
    chosen = merged(read_settings(config), *map(_setting, settings or ()), given)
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
