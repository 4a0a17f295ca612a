"""The rewards that clients report, and the file that they are appended to."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rlserve.logs.rewards import LIMIT, OPENING
from rlserve.serving.errors import Refusal
from rlserve.serving.mismatch import Schema, mismatch, shown
from rlserve.serving.schemas import table
from rlserve.serving.served_policy import LONGEST_ID
from rlserve_runtime.acting.line_file import Kind, LineFile, timestamp
from rlserve_runtime.engines.decision import decision_id
from rlserve_runtime.format import noise

_LONGEST_DECISION_ID = len(decision_id(noise.LIMIT, "x" * LONGEST_ID, noise.LIMIT))
_LARGEST = LIMIT / 10

FIELDS: dict[str, Schema] = {
    "decision_id": {
        "type": "string",
        "minLength": 1,
        "maxLength": _LONGEST_DECISION_ID,
        "description": "From the decision's reply. At t 0, the id that was sent with it also works.",
    },
    "reward": {
        "oneOf": [{"type": "number", "minimum": -_LARGEST, "maximum": _LARGEST}, {"type": "boolean"}],
        "description": "Higher is better. true is 1, and false is 0.",
    },
}
REWARD = table(FIELDS, list(FIELDS))

_KIND = Kind("rewards file that the server wrote", "rewards file", OPENING.encode(), mark=b'"reward":')
_to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


class RewardFile:
    """Appends all of a request's rewards, or raises `LogError` and appends none. Local servers may share the file."""

    def __init__(self, path: Path) -> None:
        self._file = LineFile(path, _KIND)
        self.probe()

    def probe(self) -> None:
        self._file.probe()

    def write(self, rewards: Sequence[Mapping[str, Any]]) -> None:
        if not rewards:
            return
        now = timestamp()
        rows = ({"received": now, "decision_id": x["decision_id"], "reward": float(x["reward"])} for x in rewards)
        lines = [_to_json(row).encode() for row in rows]
        with self._file.appending() as (append, _):
            append(lines)


def checked_rewards(body: Any, most: int) -> list[Mapping[str, Any]]:
    """Returns the rewards in a request's body, which is one of them or an array."""
    if isinstance(body, dict):
        _check(body, "")
        return [body]
    if not isinstance(body, list):
        raise Refusal("body", f"It is {shown(body)}, but must be an object, or an array of objects.")
    if len(body) > most:
        raise Refusal("body", f"It has {len(body):,} rewards, and --max-batch allows {most:,}. Send fewer.", 413)
    for index, reward in enumerate(body):
        _check(reward, f"[{index}]")
    return body


def _check(reward: Any, place: str) -> None:
    for name, schema in FIELDS.items():
        if isinstance(reward, dict) and name in reward and (fault := mismatch(schema, reward[name], name)):
            raise Refusal(f"{place}.{name}".lstrip("."), fault)
    if fault := mismatch(REWARD, reward, place):
        raise Refusal(place or "body", fault)
