"""The options with which `eval` and `train` read a log and its rewards."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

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
        default="last",
        help="Which reward a repeated id gets. The default is the last.",
    ),
    click.option(
        "--missing-reward", metavar="X", type=float, help="For a decision that has none. Else it is left out."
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

    return Rewards(paths=paths, missing=values.pop("missing_reward"), **values)


def refuse_given(names: Iterable[str], reason: str) -> None:
    for name in names:
        if click.get_current_context().get_parameter_source(name) is ParameterSource.COMMANDLINE:
            raise InputError(f"--{name.replace('_', '-')} {reason}. Leave it out.")
