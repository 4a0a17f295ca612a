import dataclasses
import json
import sys
from pathlib import Path

import click

from rlserve.cli.arguments import PATH, as_json, policy_path
from rlserve.cli.output import FOUND_A_FAULT, print_json, printable


@click.command("replay")
@policy_path
@click.argument("logs", metavar="LOG...", type=PATH, nargs=-1, required=True)
@click.option(
    "--tolerance",
    metavar="X",
    type=click.FloatRange(0, 1),
    default=1e-4,
    show_default=True,
    help="For numbers other than discrete actions.",
)
@as_json
def command(path: Path, logs: tuple[Path, ...], tolerance: float, as_json: bool) -> None:
    """Make a log's decisions again, and exit with 1 if any differs.

    \b
    Example:
      rlserve replay bandit.onnx decisions.jsonl
    """
    from rlserve.logs.replaying import replay
    from rlserve_runtime.engines.select import open_verified
    from rlserve_runtime.format.policy_file import read_policy_file

    found = replay(open_verified(read_policy_file(path)), logs, tolerance)
    if as_json:
        counts = {key: getattr(found, key) for key in ("replayed", "differ", "differences", "other_policies")}
        print_json(counts | {"torn_lines": dataclasses.asdict(found.torn)})
    else:
        lines = [
            "{place}, {decision_id}: logged {0}, replayed {1}".format(
                json.dumps(each["logged"]), json.dumps(each["replayed"]), **each
            )
            for each in found.differences
        ]
        lines.append(f"{found.replayed:,} decisions replayed, {found.differ:,} differ.")
        lines += [f"{count:,} of policy {id} were passed over." for id, count in found.other_policies.items()]
        lines += [f"Lines cut short: {found.torn}."] * bool(found.torn)
        print(*map(printable, lines), sep="\n")
    if found.differ:
        sys.exit(FOUND_A_FAULT)
