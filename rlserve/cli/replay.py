import dataclasses
import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from rlserve.cli.arguments import (
    AsJson,
    PolicyPath,
    path_argument,
)
from rlserve.cli.output import FOUND_A_FAULT, print_json
from rlserve_runtime.support.messages import printable


def command(
    path: PolicyPath,
    logs: Annotated[list[Path], path_argument("LOG", "Decision logs.")],
    tolerance: Annotated[float, typer.Option(metavar="X", min=0, max=1, help="For all but discrete actions.")] = 1e-4,
    as_json: AsJson = False,
) -> None:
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
