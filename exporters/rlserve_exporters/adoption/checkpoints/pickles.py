"""Reads a pickle as inert data. Nothing that it names is imported, looked up or called.

Only containers, numbers and strings are built. Any other object becomes a record of how the pickle asked for it.
A malformed pickle raises one of Python's own errors, which `by_trainer.py` reports as damage.
"""

import operator
import pickletools
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import IO, Any

import numpy as np

from rlserve_runtime.errors import InvalidModelError
from rlserve_runtime.support import limits
from rlserve_runtime.support.arrays import Array

STORED = "persistent id"
"""The name of a record that refers to data outside the pickle."""

_LITERAL = re.compile(r"(SHORT_)?(BIN)?(INT|LONG|FLOAT|STRING|UNICODE|BYTES|BYTEARRAY)\d?")
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_IGNORED = ("PROTO", "FRAME", "READONLY_BUFFER", "STOP")


@dataclass(eq=False, repr=False)
class Record:
    """A class or function that the pickle names, or the result of calling one.

    Attributes:
        name: Such as "torch.nn.modules.activation.Tanh".
        arguments: Those of the call, or None if it is only named.
        state: What the pickle then put into the object, usually its attributes.
    """

    name: str
    arguments: tuple[Any, ...] | None = None
    state: Any = None
    items: dict[Any, Any] = field(default_factory=dict)

    @property
    def short_name(self) -> str:
        return self.name.rpartition(".")[2]


def read_pickle(file: IO[bytes], name: str, stored: list[Record] | None = None) -> Any:
    """Reads one pickle, and leaves the file just after it. `stored` collects its references to outside data."""
    machine = _Machine()
    for count, (opcode, argument, _) in enumerate(pickletools.genops(file)):
        if count == limits.PICKLE.most:
            raise InvalidModelError(limits.PICKLE.refusal(name))
        machine.step(opcode.name, argument)
        if opcode.name == "BINPERSID" and stored is not None:
            stored.append(machine.stack[-1])
    return machine.stack.pop()


class _Machine:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self._below_marks: list[list[Any]] = []
        self._memo: dict[int, Any] = {}

    def step(self, op: str, argument: Any) -> None:
        stack = self.stack
        if op in ("PUT", "BINPUT", "LONG_BINPUT", "MEMOIZE"):
            self._memo[len(self._memo) if argument is None else argument] = stack[-1]
        elif op == "MARK":
            self._below_marks.append(stack)
            self.stack = []
        elif op in ("APPEND", "APPENDS", "ADDITEMS"):
            items = self._taken(1 if op == "APPEND" else None)
            if not isinstance(self.stack[-1], Record):  # A deque, for one. No reader needs its items.
                self.stack[-1].extend(items)
        elif op in ("SETITEM", "SETITEMS"):
            pairs, target = _paired(self._taken(2 if op == "SETITEM" else None)), self.stack[-1]
            (target.items if isinstance(target, Record) else target).update(pairs)
        elif op == "BUILD":
            state = stack.pop()
            if isinstance(stack[-1], Record):
                stack[-1].state = state
        elif op in ("POP", "POP_MARK"):
            self._taken(1 if op == "POP" and stack else None)
        elif op not in _IGNORED:
            value = self._value(op, argument)
            self.stack.append(value)

    def _value(self, op: str, argument: Any) -> Any:
        match op:
            case _ if _LITERAL.fullmatch(op):
                return argument
            case _ if op in _CONSTANTS:
                return _CONSTANTS[op]
            case "GET" | "BINGET" | "LONG_BINGET":
                return self._memo[argument]
            case "EMPTY_LIST" | "EMPTY_SET" | "LIST" | "FROZENSET":
                return self._taken(0 if op.startswith("EMPTY") else None)
            case "EMPTY_DICT" | "DICT":
                return _paired(self._taken(None if op == "DICT" else 0))
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self._taken(None if op == "TUPLE" else int(op[-1])))
            case "GLOBAL" | "STACK_GLOBAL":
                return Record(".".join(argument.split(" ") if op == "GLOBAL" else (x[:200] for x in self._taken(2))))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                called, arguments, *_ = self._taken(3 if op == "NEWOBJ_EX" else 2)
                if called.name == "collections.OrderedDict" and not arguments:
                    return {}
                if isinstance(arguments, tuple):
                    return Record(called.name, arguments)
            case "BINPERSID":
                return Record(STORED, (self.stack.pop(),))
        raise ValueError(f"its pickle has a misplaced or unusual {op}")

    def _taken(self, count: int | None) -> list[Any]:
        """Pops that many values, or with None all since the last mark."""
        if count is None:
            taken, self.stack = self.stack, self._below_marks.pop()
            return taken
        return [self.stack.pop() for _ in range(count)][::-1]


def _paired(values: list[Any]) -> dict[Any, Any]:
    """Keeps the keys that are text. No reader needs another, and hashing a crafted one could take for ever."""
    return {key: value for key, value in zip(values[::2], values[1::2], strict=True) if isinstance(key, str)}


def integers(values: Iterable[Any]) -> tuple[int, ...]:
    """Returns a shape, whose numbers may be numpy's."""
    return tuple(operator.index(array_of(each).item()) for each in values)


def array_of(value: Any) -> Array:
    """Returns the numbers of a pickled numpy array or scalar, or of a plain number."""
    match value:
        case int() | float():
            return np.array(value)
        case Record(short_name="scalar", arguments=(dtype, data)):
            return _decoded(data, dtype, (), "C")
        case Record(short_name="_frombuffer", arguments=(data, dtype, shape, order)):
            return _decoded(data, dtype, shape, order)
        case Record(short_name="_reconstruct", state=(_, shape, dtype, is_fortran, data)):
            return _decoded(data, dtype, shape, "F" if is_fortran else "C")
    raise TypeError("something else stands where an array should")


def dtype_of(value: Any) -> np.dtype[Any]:
    match value:
        case Record(short_name="dtype", arguments=(str(code), *_), state=(_, "<" | ">" | "|" as order, *_)):
            if re.fullmatch("b1|[iu][1248]|f[248]", code):
                dtype: np.dtype[Any] = np.dtype(order + code)
                return dtype
    raise TypeError("an array does not hold numbers")


def _decoded(data: Any, dtype: Any, shape: Any, order: Any) -> Array:
    match data:
        case Record(name="_codecs.encode", arguments=(str(text), _)):  # Bytes, before protocol 3.
            data = text.encode("latin-1")
    return np.frombuffer(data, dtype_of(dtype)).reshape(tuple(map(operator.index, shape)), order=order)
