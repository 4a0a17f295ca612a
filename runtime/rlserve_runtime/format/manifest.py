"""The manifest, which describes every input and output of a policy. See docs/format.md."""

import itertools
import json
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, TypeVar

from rlserve_runtime.errors import IncompatibleModelError, InvalidModelError
from rlserve_runtime.format import versions
from rlserve_runtime.format.nesting import layout_of
from rlserve_runtime.format.processing import ActionProcessing, ModelWiring, ObservationProcessing
from rlserve_runtime.support import limits, schema
from rlserve_runtime.support.messages import brief
from rlserve_runtime.support.schema import Count, Fraction, Natural, NonNegative, Positive, Range, SchemaError

DType = Literal[
    "float32", "float64", "float16", "int64", "int32", "int16", "int8",
    "uint64", "uint32", "uint16", "uint8", "bool",
]  # fmt: skip
Int32 = Annotated[int, Range(-(2**31), 2**31 - 1)]
E = TypeVar("E", bound="Entry")

OBSERVATION, STATE, MASK = "obs__", "state__", "mask__"
ACTION, NEXT_STATE, PARAMS, PROBS = "action__", "next_state__", "params__", "probs__"
"""Graph tensors are named with one of these prefixes and an entry's `tensor` key."""

QUEUED = "actions_queued"
"""The key of the state that is 1 while a chunk has steps left. The network's result is then not needed."""

UNIFORM = "uniform"
"""The `algorithm` in the source of a policy that `rlserve init` wrote."""


@dataclass(frozen=True)
class TensorType:
    """A graph input or output. The shape leaves out the batch axis."""

    dtype: str
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.dtype} [{', '.join(['B', *map(str, self.shape)])}]"


@dataclass(frozen=True, kw_only=True)
class Entry:
    """One array of an observation or action, as the environment has it. Lists are flat, in C order."""

    name: str
    tensor: str
    path: tuple[str | Natural, ...] = ()
    dtype: DType
    shape: tuple[Count, ...]
    sizes: tuple[Count, ...] | None = None
    start: tuple[Int32, ...] | None = None
    low: tuple[float | None, ...] | None = None
    high: tuple[float | None, ...] | None = None
    labels: tuple[str, ...] | None = None
    units: tuple[str, ...] | None = None
    signal: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        limits.check_shape(self.shape, "it", SchemaError)
        limits.NESTING.check(len(self.path), "its path", SchemaError)
        for key in ("sizes", "start", "low", "high", "units"):
            values = getattr(self, key)
            if values is not None and len(values) != self.size:
                raise SchemaError(f"{key} has {len(values)} values, but the shape {list(self.shape)} has {self.size}.")
        if (self.sizes is None) != (self.start is None):
            raise SchemaError("sizes and start go together. Give both or neither.")
        # Labels name a discrete entry's choices, or any entry's elements.
        counts = {self.size, sum(self.sizes or [self.size])}
        if self.labels is not None and len(self.labels) not in counts:
            expected = " or ".join(map(str, sorted(counts)))
            raise SchemaError(f"there are {len(self.labels)} labels, but there must be {expected}.")
        if (order := getattr(self, "model_order", None)) and sorted(order) != sorted(set(self.labels or ())):
            raise SchemaError("model_order must have each of the labels once.")
        for low, high in zip(self.low or (), self.high or (), strict=False):
            if low is not None and high is not None and low > high:
                raise SchemaError(f"low is {low}, which is above high, {high}.")

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def choices(self) -> int:
        """The width of a discrete entry's mask, scores or one-hot code; 0 if it is not discrete."""
        return sum(self.sizes or ())

    @property
    def branch_starts(self) -> list[int]:
        """Where each branch begins among those `choices`."""
        return [0, *itertools.accumulate(self.sizes[:-1])] if self.sizes else []

    @property
    def tensor_type(self) -> TensorType:
        if self.sizes:
            return TensorType("int32", self.shape)
        return TensorType("uint8" if self.dtype == "uint8" else "float32", self.shape)


@dataclass(frozen=True, kw_only=True)
class Observation(ObservationProcessing, Entry):
    """An observation entry, with the preprocessing that is applied before the network.

    Attributes:
        learnt: True if `mean` and `stddev` come from training, and so change as training continues.
    """

    learnt: bool | None = None

    @property
    def takes_infinity(self) -> bool:
        """Whether a clip makes every value finite before the network sees it."""
        if self.outside and self.low and self.high and None not in (*self.low, *self.high):
            return True
        return self.clip is not None and all(self.scale or ())


@dataclass(frozen=True, kw_only=True)
class Action(ActionProcessing, Entry):
    kind: Literal["discrete", "continuous"]
    masked: bool = False
    distribution: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        limits.ENTRY.check(self.choices, "its mask", SchemaError)
        if (self.kind == "discrete") != bool(self.sizes):
            raise SchemaError("a discrete action needs sizes, and a continuous one has none.")
        if self.kind == "continuous" and (self.masked or not self.dtype.startswith("float")):
            raise SchemaError("a continuous action must have a float dtype, and cannot be masked.")


@dataclass(frozen=True, kw_only=True)
class State:
    name: str
    tensor: str
    shape: tuple[Count, ...]

    def __post_init__(self) -> None:
        limits.check_shape(self.shape, "it", SchemaError)


@dataclass(frozen=True, kw_only=True)
class Defaults:
    """The default temperature and epsilon. The graph has no input for one that is None."""

    temperature: NonNegative | None = None
    epsilon: Fraction | None = None


@dataclass(frozen=True, kw_only=True)
class NetworkRecord(ModelWiring):
    """The network inside a policy.

    Attributes:
        weights: A hash of the weights only. It is empty for a network without weights.
        inputs: The names of the observations and of the `feedback` entries, in the network's order.
        feedback: The entries that the policy fills in itself: fed-back actions, derived terms and constants.
    """

    weights: str = ""
    inputs: tuple[str, ...] = ()
    feedback: tuple[Observation, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Manifest:
    model_format_version: int = versions.MODEL_FORMAT_VERSION
    requires: tuple[str, ...] = ()
    trainer_version: str
    id: str
    sha256: str
    source: dict[str, Any] = field(default_factory=dict)
    observations: tuple[Observation, ...]
    actions: tuple[Action, ...]
    state: tuple[State, ...] = ()
    noise: Natural
    defaults: Defaults = field(default_factory=Defaults)
    extras: tuple[str, ...] = ()
    control_period: Positive | None = None
    terms: tuple[str, ...] | None = None
    wrappers: tuple[str, ...] | None = None
    network: NetworkRecord | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    reference: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[0-9]{1,10}(\.[0-9]{1,10}){2}", self.trainer_version):
            raise SchemaError(f"trainer_version is {brief(self.trainer_version)}, not like '1.2.3'.")
        for role, entries in (("observations", self.observations), ("actions", self.actions)):
            if not entries:
                raise SchemaError(f"{role} is empty. A policy needs at least one.")
            _check_names(role, entries)
            layout_of(entries)
        _check_names("state", self.state)
        limits.ENTRIES.check(len(self.extras), "extras", SchemaError)
        row = sum(math.prod(kind.shape) for kind in (self.inputs | self.outputs).values())
        limits.TENSOR.check(row, "one decision, in all its inputs and outputs,", SchemaError)

    @property
    def sampling(self) -> dict[str, float]:
        """The sampling settings that the graph takes, with their default values."""
        return {name: value for name, value in vars(self.defaults).items() if value is not None}

    @property
    def discrete_actions(self) -> list[Action]:
        """The discrete actions, which are the ones that take a mask."""
        return [action for action in self.actions if action.sizes]

    @property
    def has_log_prob(self) -> bool:
        """False if an action has no density. The graph's `log_prob` then only tells whether the step is valid."""
        return all(action.distribution != "implicit" for action in self.actions)

    @property
    def is_uniform(self) -> bool:
        return self.source.get("algorithm") == UNIFORM

    @property
    def state_shapes(self) -> dict[str, tuple[int, ...]]:
        return {entry.tensor: entry.shape for entry in self.state}

    @property
    def inputs(self) -> dict[str, TensorType]:
        """Every input that the graph has."""
        types = {OBSERVATION + entry.tensor: entry.tensor_type for entry in self.observations}
        types |= {STATE + entry.tensor: TensorType("float32", entry.shape) for entry in self.state}
        types |= {MASK + a.tensor: TensorType("float32", (a.choices,)) for a in self.discrete_actions}
        if self.noise:
            types["noise"] = TensorType("float32", (self.noise,))
        return types | dict.fromkeys(self.sampling, TensorType("float32", ()))

    @property
    def outputs(self) -> dict[str, TensorType]:
        """The outputs that every decision needs: all except the extras and the versions."""
        types = {ACTION + entry.tensor: entry.tensor_type for entry in self.actions}
        types["log_prob"] = TensorType("float32", ())
        return types | {NEXT_STATE + entry.tensor: TensorType("float32", entry.shape) for entry in self.state}

    def recorded_shape(self, output: str) -> tuple[int, ...] | None:
        """Returns an output's shape from the reference trajectory, the only place that records the shapes of extras."""
        try:
            return tuple(self.reference["steps"][0]["outputs"][output]["shape"][1:])
        except (LookupError, TypeError):
            return None

    def to_json(self) -> str:
        return json.dumps(schema.plain(self), allow_nan=False, separators=(",", ":"))


def unprocessed(entry: E) -> E:
    """Returns the entry as the environment defines it, without the policy's processing keys."""
    keys = {"learnt", *vars(ObservationProcessing()), *vars(ActionProcessing())} & vars(entry).keys()
    return replace(entry, **dict.fromkeys(keys))  # type: ignore[arg-type]


def tensor_keys(names: Iterable[str]) -> list[str]:
    """Converts users' names to distinct `[a-z0-9_]` keys, which SavedModel signatures keep unchanged."""
    keys: list[str] = []
    for name in names:
        key = stem = re.sub(r"[^a-z0-9_]+", "_", name.lower()).strip("_") or "x"
        suffix = 1
        while key in keys:
            suffix += 1
            key = f"{stem}_{suffix}"
        keys.append(key)
    return keys


def decode_manifest(text: bytes, name: str) -> dict[str, Any]:
    """Parses the JSON and refuses a format that this runtime does not read, before any other check."""
    what = f"{name}, in its manifest,"
    limits.MANIFEST.check(len(text), what, InvalidModelError)
    try:
        document = json.loads(text.decode(), parse_constant=_refuse_constant)
    except RecursionError:
        raise InvalidModelError(limits.NESTING.refusal(what)) from None
    except ValueError as error:
        raise _damaged(name, f"it is not valid JSON ({error}).") from None
    version = document.get("model_format_version") if isinstance(document, dict) else None
    if type(version) is not int:
        raise _damaged(name, "it has no whole-number model_format_version.")
    if version not in versions.READABLE_FORMATS:
        raise IncompatibleModelError(
            f"{name} is in model format {version}, but rlserve {versions.RELEASE} reads format "
            f"{', '.join(map(str, versions.READABLE_FORMATS))}. "
            "Upgrade rlserve here, or export the checkpoint again with this release."
        )
    limits.check_nesting(document, what, InvalidModelError)
    requires = document.get("requires")
    if isinstance(requires, list) and (unknown := sorted(set(map(str, requires)) - versions.KNOWN_FEATURES)):
        raise IncompatibleModelError(
            f"{name} requires {brief(unknown)}, which rlserve {versions.RELEASE} does not know. Upgrade rlserve."
        )
    return dict(document)


def parse_manifest(document: dict[str, Any], name: str) -> Manifest:
    try:
        return schema.parse(Manifest, document, by_hand=False)
    except SchemaError as error:
        raise _damaged(name, str(error)) from None


def _check_names(role: str, entries: Sequence[Entry | State]) -> None:
    limits.ENTRIES.check(len(entries), role, SchemaError)
    for entry in entries:
        if not re.fullmatch(r"[a-z0-9_]+", entry.tensor):
            raise SchemaError(f"the tensor key {brief(entry.tensor)} must be spelt in [a-z0-9_].")
    if not len(entries) == len({e.name for e in entries}) == len({e.tensor for e in entries}):
        raise SchemaError(f"two {role} entries share a name. Give each its own.")


def _refuse_constant(word: str) -> None:
    raise ValueError(f"strict JSON has no {word}")


def _damaged(name: str, fault: str) -> InvalidModelError:
    return InvalidModelError(f"{name} has a damaged manifest: {fault} Copy or export the file again.")
