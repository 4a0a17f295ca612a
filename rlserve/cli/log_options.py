"""The options with which `eval` and `train` read a log and its rewards."""

import contextlib
import math
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Literal

import click
from click.core import ParameterSource

from rlserve.cli.arguments import PATH
from rlserve_runtime.errors import InputError

if TYPE_CHECKING:
    from rlserve.logs.rewards import Rewards

_OPTIONS = (
    click.option("--logs", metavar="FILE", type=PATH, multiple=True, help="A decision log. May be repeated."),
    click.option("--rewards", metavar="FILE", type=PATH, multiple=True, help="CSV or JSON Lines. May be repeated."),
    click.option("--id-column", metavar="NAME", help="In the rewards. The default is decision_id, or else id."),
    click.option("--reward-column", metavar="NAME", default="reward", help="The default is reward."),
    click.option("--decimal", type=click.Choice([".", ","]), help="The rewards' decimal mark, where that is unclear."),
    click.option(
        "--duplicates",
        type=click.Choice(["last", "first", "sum"], case_sensitive=False),
        help="Which reward an id gets that has several.",
    ),
    click.option(
        "--missing-reward", metavar="X", help="For a decision that has none: a number, or unknown to leave it out."
    ),
)
_READING = ("id_column", "reward_column", "decimal", "duplicates", "missing_reward")


def log_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def take_rewards(flags: dict[str, Any]) -> "Rewards | None":
    """Takes the rewards' options out of a command's flags. It is None if there is no log to read."""
    paths, values = flags.pop("rewards"), {name: flags.pop(name) for name in _READING}
    if bool(paths) != bool(flags["logs"]):
        raise InputError("--logs and --rewards go together. Pass both.")
    if not paths:
        refuse_given(_READING, "is for --logs")
        return None
    from rlserve.logs.rewards import Rewards

    return Rewards(paths=paths, missing=_missing(values.pop("missing_reward")), **values)


def _missing(text: str | None) -> float | Literal["unknown"] | None:
    if text is None:
        return None
    if text.lower() == "unknown":
        return "unknown"
    with contextlib.suppress(ValueError):
        if math.isfinite(number := float(text)):
            return number
    raise InputError(f"--missing-reward is {text!r}, but must be a finite number, or unknown.")


def refuse_given(names: Iterable[str], reason: str) -> None:
    for name in names:
        if click.get_current_context().get_parameter_source(name) is ParameterSource.COMMANDLINE:
            raise InputError(f"--{name.replace('_', '-')} {reason}. Leave it out.")
