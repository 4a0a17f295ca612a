"""All size limits. docs/limits.md lists them, and a test checks that list."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from rlserve_runtime.errors import Error, InputError

_COUNTLESS = 2**63
_CHUNK = 2**20


@dataclass(frozen=True)
class Limit:
    most: int
    unit: str
    fix: str

    def check(self, found: int, what: str, error: type[Exception] = InputError) -> None:
        if found > self.most:
            raise error(self.refusal(what, found))

    def refusal(self, what: str, found: int = _COUNTLESS) -> str:
        """Returns the error message. Omit `found` if counting stopped at the limit."""
        if found >= _COUNTLESS:
            return f"{what} has over {self.most:,} {self.unit}, which is the limit. {self.fix}"
        return f"{what} has {found:,} {self.unit}, but the limit is {self.most:,}. {self.fix}"


_SMALLER = "If it is a real policy, export a smaller network."
_RIGHT_FILE = "Check that it is the right file."

MODEL = Limit(2**31 - 1, "bytes", _SMALLER)  # This is protobuf's limit.
MANIFEST = Limit(2**28, "bytes", "Export it with smaller observations, or less metadata.")
DOCUMENT = Limit(2**26, "bytes", _RIGHT_FILE)
LINE = Limit(2**26, "bytes", _RIGHT_FILE)
REWARD_ROW = Limit(2**22, "characters", _RIGHT_FILE)
ARCHIVE = Limit(2**28, "bytes once unpacked", "Unpack it, and pass the ONNX file with a spec.")
PICKLE = Limit(2_000_000, "instructions in a pickle", "Save only the network's weights.")
RECORDING = Limit(2**30, "bytes once unpacked", "Record fewer steps.")
RECORDED_STEPS = Limit(1_000_000, "steps", "Record fewer steps.")
NESTING = Limit(64, "levels of nesting", "Flatten it.")

ENTRIES = Limit(4096, "entries", "Join small arrays into one.")
AXES = Limit(30, "axes", "Flatten it.")  # numpy 1 has 32, and a group's block of steps needs two more.
ENTRY = Limit(2**24, "values", "Check its shape.")

NODES = Limit(100_000, "nodes", _SMALLER)
ROUNDS = Limit(10_000, "rounds of loops", "Look for a loop that never ends.")
TENSOR = Limit(2**26, "values", _SMALLER)
HELD = Limit(2**27, "values in memory at once", _SMALLER)
OPERATIONS = Limit(2**37, "operations", _SMALLER)

AGENTS = Limit(10_000_000, "agents", "Split it into several groups.")
GROUP_STATE = Limit(2**31, "values of state", "Split it into several groups.")
SNAPSHOT = Limit(2**34, "bytes", "Take a snapshot of some ids at a time.")

THREADS = 1024
ENVIRONMENTS = 65_536


def size_of(shape: Iterable[int]) -> int:
    """Returns the number of elements, capped at 2**63, because a file may declare any shape."""
    size = 1
    for length in shape:
        size = min(size * abs(length), _COUNTLESS)
    return size


def check_shape(shape: Sequence[int], what: str, error: type[Exception]) -> None:
    """Checks the shape of one observation, action or state against the limits."""
    AXES.check(len(shape), what, error)
    ENTRY.check(size_of(shape), what, error)


def check_nesting(value: object, what: str, error: type[Exception] = InputError, depth: int = 0) -> None:
    """Refuses a value that is nested too deeply or contains itself, so that later code can recurse safely."""
    if isinstance(value, Mapping | list | tuple):
        if depth == NESTING.most:
            raise error(NESTING.refusal(what))
        for item in value.values() if isinstance(value, Mapping) else value:
            if type(item) not in (float, int, str):
                check_nesting(item, what, error, depth + 1)


def read_file(path: Path, limit: Limit, too_large: type[Error] = InputError, role: str = "") -> bytes:
    """Reads a file. An oversized regular file is refused before reading, and a pipe when it passes the limit."""
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            limit.check(size, str(path), too_large)
            parts = [file.read(size)]
            while part := file.read(_CHUNK):
                parts.append(part)
                if (size := size + len(part)) > limit.most:
                    raise too_large(limit.refusal(str(path)))
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {role}{path}: {getattr(error, 'strerror', error)}. Check the path.") from None
    return b"".join(parts)
