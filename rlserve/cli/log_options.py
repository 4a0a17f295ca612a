"""The options with which `check`, `eval` and `train` read a log and its rewards."""

import contextlib
import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from rlserve.cli.arguments import path_option, refuse_given
from rlserve_runtime.errors import InputError

if TYPE_CHECKING:
    from rlserve.logs.rewards import Rewards


Logs = Annotated[list[Path] | None, path_option("A decision log. May be repeated.")]
RewardFiles = Annotated[list[Path] | None, path_option("CSV or JSON Lines. May be repeated.")]
IdColumn = Annotated[
    str | None, typer.Option(metavar="NAME", help="The rewards' id column: decision_id or id by default.")
]
RewardColumn = Annotated[str, typer.Option(metavar="NAME", help="The column that holds the reward.")]
Decimal = Annotated[Literal[".", ","] | None, typer.Option(help="The rewards' decimal mark, where that is unclear.")]
Duplicates = Annotated[
    Literal["last", "first", "sum"] | None,
    typer.Option(case_sensitive=False, help="What to do with several rewards for one id."),
]
MissingReward = Annotated[
    str | None, typer.Option(metavar="X", help="For a decision that has none: a number, or unknown to leave it out.")
]


def rewards_of(
    context: typer.Context,
    logs: list[Path] | None,
    files: list[Path] | None,
    id_column: str | None,
    reward_column: str,
    decimal: Decimal,
    duplicates: Duplicates,
    missing_reward: str | None,
) -> "Rewards | None":
    """Returns the reward settings from the options, or None if there is no log to read."""
    if bool(files) != bool(logs):
        raise InputError("--logs and --rewards go together. Pass both.")
    if not files:
        refuse_given(
            context, ("id_column", "reward_column", "decimal", "duplicates", "missing_reward"), "is for --logs"
        )
        return None
    from rlserve.logs.rewards import Rewards

    return Rewards(
        paths=tuple(files),
        id_column=id_column,
        reward_column=reward_column,
        decimal=decimal,
        duplicates=duplicates,
        missing=_missing(missing_reward),
    )


def _missing(text: str | None) -> float | Literal["unknown"] | None:
    if text is None:
        return None
    if text.lower() == "unknown":
        return "unknown"
    with contextlib.suppress(ValueError):
        if math.isfinite(number := float(text)):
            return number
    raise InputError(f"--missing-reward is {text!r}, but must be a finite number, or unknown.")
