from pathlib import Path
from typing import Annotated

from rlserve.cli.arguments import path_argument, path_option
from rlserve.cli.output import file_size
from rlserve_runtime.format.labels import has_choice_labels
from rlserve_runtime.format.manifest import Entry
from rlserve_runtime.format.policy_file import read_policy_file
from rlserve_runtime.support.messages import brief, printable


def command(
    contract: Annotated[Path, path_argument("CONTRACT", "A TOML or JSON file of the observations and actions.")],
    out: Annotated[Path, path_option("The policy file to write.", "--out", "-o")],
) -> None:
    """Write a first policy from a contract. It chooses uniformly at random.

    Serve it with a log, and train the next policy from that. In the contract,
    an entry with only labels is one of those choices, and an observation with
    only a name is one number.

    \b
    Example:
      rlserve init contract.toml -o live.onnx
    """
    from rlserve.initializing import init

    file = read_policy_file(init(contract, out))
    print(printable(f"Wrote {out} ({file_size(file.size)}): policy {file.manifest.id}, which chooses at random."))
    for verb, entries in (("takes", file.manifest.observations), ("gives", file.manifest.actions)):
        for entry in entries:
            print(printable(f"  {verb} {entry.name!r}: {_values(entry)}"))


def _values(entry: Entry) -> str:
    """Shows how the contract was understood."""
    if entry.size > 1:
        return f"{'choices' if entry.sizes else 'numbers'} of shape {list(entry.shape)}"
    if has_choice_labels(entry):
        return f"one of {brief(list(entry.labels or ()))}"
    return f"one of {entry.choices:,} choices" if entry.sizes else "a number"
