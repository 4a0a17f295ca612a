"""The names and layout of a compiled policy's structs. The C header, the C# class and WebAssembly all follow it."""

import itertools
import math
import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rlserve_runtime.compiler.targets.c.text import distinct, identifier
from rlserve_runtime.format.manifest import ACTION, MASK, NEXT_STATE, OBSERVATION, STATE, Entry, Manifest, TensorType

NAME_BYTES = 64
"""The room in an agent for its name, with the final zero."""

STATUSES = {
    "OK": "No error.",
    "BAD_OBSERVATION": "An observation is NaN, infinite, or a discrete value out of range. Check the readings.",
    "BAD_MASK": "A mask holds something other than 0 and 1, or allows nothing in a branch. Allow at least one choice.",
    "NO_MASK": "The policy was trained with masks. Pass one, with 1 for each allowed choice.",
    "BAD_SAMPLING": "Temperature is from 0 to 1e30, and epsilon from 0 to 1. One that the policy lacks must be 0.",
    "NOT_FINITE": "The policy computed NaN or infinity. Check the observations' units, or reset the agent.",
    "BAD_INDEX": "The policy computed an index that is out of range. Check the observations.",
    "BAD_ARGUMENT": (
        "A pointer is NULL, a seed or id is 2^53 or more, "
        f"a name is not 1 to {NAME_BYTES - 1} bytes of UTF-8, or a mask was given for no discrete action."
    ),
    "BAD_SNAPSHOT": "The snapshot is damaged, or is not one. Restore an earlier one, or start a new agent.",
    "SNAPSHOT_VERSION": "The snapshot's version is too new for this code. Compile the policy with a newer rlserve.",
    "SEVERAL_AGENTS": "The snapshot holds several agents, or none. Save each by itself, with group.snapshot([id]).",
    "OTHER_POLICY": "The agent is in mid-episode under another policy. Reset it first, or start a new one.",
    "SELF_TEST_FAILED": "This build does not act as the policy's source did. Check the floating-point flags.",
}
"""In the order of their codes, which programs may store. Add new ones at the end."""

# The keywords of C and C++, and the macros that systems, engines and our kernels define in lower case.
_RESERVED_WORDS = """
alignas alignof and and_eq asm at_least at_most auto bitand bitor bool break case catch cdecl char char16_t char32_t
char8_t class co_await co_return co_yield compl complex concept const const_cast consteval constexpr constinit
continue decltype default delete do double dynamic_cast else emit enum errno explicit export extern false far float
for forever friend fused_mad goto hyper i386 if imaginary inline int int32_t interface linux long mad mips mutable
namespace near new noexcept noreturn not not_eq nullptr operator or or_eq pascal private protected public register
reinterpret_cast requires restrict return short signals signed sizeof slots small square_root static static_assert
static_cast stderr stdin stdout struct sun switch template this thread_local throw true try typedef typeid typename
typeof typeof_unqual uint8_t union unix unsigned using virtual void volatile wchar_t while xor xor_eq
"""
_C_TYPES = {"float32": "float", "int32": "int32_t", "uint8": "uint8_t"}


@dataclass(frozen=True)
class Field:
    """An array in a struct.

    Attributes:
        tensor: The graph's input or output that it holds.
        entry: Its manifest entry. An extra has none.
    """

    name: str
    tensor: str
    dtype: str
    shape: tuple[int, ...]
    entry: Entry | None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def c_type(self) -> str:
        return _C_TYPES[self.dtype]


class Interface:
    """A policy as its callers see it.

    Attributes:
        results: The actions and then the extras. The decision's struct has `log_prob` after them.
        mask_starts: Where each discrete action's choices begin in the mask, by the name of its input.
        state_starts: Where each state entry begins in the agent's state, by the name of its input and its output.
    """

    def __init__(self, name: str, manifest: Manifest, extras: Mapping[str, TensorType]) -> None:
        self.name, self.manifest = name, manifest
        taken: set[str] = set()
        self.observations = [_field(OBSERVATION, entry, taken) for entry in manifest.observations]
        taken = {"log_prob"}
        self.actions = [_field(ACTION, entry, taken) for entry in manifest.actions]
        self.extras = [
            Field(_member(key, taken), key, "float32" if "float" in kind.dtype else "int32", kind.shape, None)
            for key, kind in extras.items()
        ]
        self.results = [*self.actions, *self.extras]
        discrete = manifest.discrete_actions
        self.mask_starts, self.choices = _starts([MASK + a.tensor for a in discrete], [a.choices for a in discrete])
        self.needs_mask = any(action.masked for action in discrete)
        starts, self.state_size = _starts(
            [e.tensor for e in manifest.state], [math.prod(e.shape) for e in manifest.state]
        )
        self.state_starts = {prefix + key: start for key, start in starts.items() for prefix in (STATE, NEXT_STATE)}

    @property
    def gains(self) -> list[tuple[Field, str, tuple[float, ...]]]:
        """Each action's stiffness and damping, with a value for each element."""
        return [
            (field, key, values * (field.size // len(values)))
            for field, action in zip(self.actions, self.manifest.actions, strict=True)
            for key, values in (("stiffness", action.stiffness), ("damping", action.damping))
            if values
        ]

    @property
    def fingerprint(self) -> int:
        """A hash of all that a caller's code builds in. It is the same for retrained weights."""
        fields = [
            (field.tensor, field.dtype, field.shape, entry and (entry.sizes, entry.start, entry.labels, entry.units))
            for field in (*self.observations, *self.results)
            for entry in [field.entry]
        ]
        gains = [(field.name, key, values) for field, key, values in self.gains]
        return zlib.crc32(
            ascii((fields, gains, self.snapshot_bytes, self.state_size, self.manifest.control_period)).encode()
        )

    @property
    def agent_bytes(self) -> int:
        return 32 + NAME_BYTES + 4 * (self.state_size + self.state_size % 2)

    @property
    def snapshot_bytes(self) -> int:
        """A bound: the fixed parts, two exact decimals, and the texts with every byte escaped."""
        shapes = sum(len(entry.tensor) + len(str(entry.shape)) + 4 for entry in self.manifest.state)
        return 512 + 6 * (NAME_BYTES + len(self.manifest.id.encode())) + shapes + 4 * self.state_size


def labels_choices(entry: Entry) -> bool:
    """Whether an entry's labels name its discrete choices, and not its elements."""
    return bool(entry.sizes and entry.labels and len(entry.labels) == entry.choices)


def _field(prefix: str, entry: Entry, taken: set[str]) -> Field:
    return Field(_member(entry.tensor, taken), prefix + entry.tensor, entry.tensor_type.dtype, entry.shape, entry)


def _member(key: str, taken: set[str]) -> str:
    name = key if re.fullmatch("[a-z][a-z0-9_]*", key) else identifier(key).lower()
    return distinct(name if name[:1].isalpha() else f"x{name}", taken, _RESERVED_WORDS.split())


def _starts(keys: Sequence[str], sizes: Sequence[int]) -> tuple[dict[str, int], int]:
    return dict(zip(keys, itertools.accumulate(sizes, initial=0), strict=False)), sum(sizes)
