"""A network's pre- and post-processing. A spec declares it, and the manifest records it under the same keys."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal

import numpy as np

from rlserve_runtime.support import limits
from rlserve_runtime.support.arrays import Array
from rlserve_runtime.support.schema import Count, Fraction, Natural, NonNegative, Range, SchemaError

# These become float32 constants of a graph.
Constant = Annotated[float, Range(-3.4e38, 3.4e38)]
Spread = Annotated[float, Range(0, 3.4e38, open_below=True)]

CLOCK, ENCODER = "clock", "encoder"
"""What `from` may name, other than an observation."""


@dataclass(frozen=True, kw_only=True)
class ObservationProcessing:
    """An observation's preprocessing steps, in the order applied. A single value applies to every element.

    Attributes:
        feedback, from_, value: Where the policy gets an entry that the caller does not pass.
        model_order: The labels in the model's order, where that is not the caller's.
        indirect: True if the model does not take this entry itself, but only what is derived from it.
    """

    feedback: str | None = None
    from_: str | None = None
    period: Spread | None = None
    stand_below: Spread | None = None
    value: tuple[Constant, ...] | None = None
    outside: Literal["clip", "refuse"] | None = None
    offset: tuple[Constant, ...] | None = None
    scale: tuple[Constant, ...] | None = None
    mean: tuple[Constant, ...] | None = None
    stddev: tuple[Spread, ...] | None = None
    clip: Spread | None = None
    model_order: tuple[str, ...] | None = None
    history: Count | None = None
    delay: Natural | None = None
    indirect: bool | None = None
    source: str | None = None

    @property
    def is_internal(self) -> bool:
        """Whether the policy fills this entry in itself."""
        return bool(self.feedback or self.from_ or self.value)


@dataclass(frozen=True, kw_only=True)
class ActionProcessing:
    """An action's post-processing steps, in the order applied. The application itself applies the PD gains.

    An export's id hashes the repr of its actions. Keys with `repr=False` reach the id through the manifest alone, so
    that a policy's id does not depend on the keys that it lacks.
    """

    source: str | None = None
    model_order: tuple[str, ...] | None = field(default=None, repr=False)
    chunk: Count | None = field(default=None, repr=False)
    execute: Count | None = field(default=None, repr=False)
    ensemble: Constant | None = field(default=None, repr=False)
    mask: str | None = None
    probabilities: bool | None = None
    binary: bool | None = field(default=None, repr=False)
    greedy: bool | None = None
    stddev: tuple[Spread, ...] | str | None = None
    log_stddev: tuple[Constant, ...] | str | None = None
    clip: Spread | None = None
    scale: tuple[Constant, ...] | None = None
    offset: tuple[Constant, ...] | None = None
    relative_to: str | None = field(default=None, repr=False)
    smoothing: tuple[Fraction, ...] | None = field(default=None, repr=False)
    max_step: tuple[Spread, ...] | None = field(default=None, repr=False)
    stiffness: tuple[NonNegative, ...] | None = None
    damping: tuple[NonNegative, ...] | None = None

    @property
    def is_filtered(self) -> bool:
        """Whether the action depends on the previous one."""
        return bool(self.smoothing or self.max_step)


@dataclass(frozen=True, kw_only=True)
class StateSpec:
    """One recurrent state. Several sources, such as an LSTM's h and c, are stacked. `shape` is that of one source."""

    name: str
    source: tuple[str, ...]
    next: tuple[str, ...]
    shape: tuple[Count, ...] | None = None
    initial: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        limits.check_shape(self.shape or (), "it", SchemaError)
        if not self.source or len(self.source) != len(self.next):
            raise SchemaError(f"source names {len(self.source)} tensors, and next {len(self.next)}. Pair them up.")


@dataclass(frozen=True, kw_only=True)
class HistorySpec:
    """How the model expects the frames to be arranged, for observations that have a `history`."""

    layout: Literal["by_entry", "by_frame"] | None = None
    order: Literal["oldest_first", "newest_first"] | None = None
    start: Literal["zeros", "repeat"] | None = None

    def with_defaults(self) -> "HistorySpec":
        return HistorySpec(
            layout=self.layout or "by_entry", order=self.order or "oldest_first", start=self.start or "zeros"
        )


@dataclass(frozen=True, kw_only=True)
class ModelWiring:
    """The settings that do not belong to a single observation or action."""

    state: tuple[StateSpec, ...] = ()
    history: HistorySpec | None = None
    constants: dict[str, float | bool] = field(default_factory=dict)
    noise: tuple[str, ...] = ()
    extra_sources: dict[str, str] = field(default_factory=dict)


def positions_of(wanted: Sequence[str], labels: Sequence[str]) -> list[int]:
    """Returns where each wanted label is among `labels`."""
    positions = {label: position for position, label in enumerate(labels)}
    return [positions[label] for label in wanted]


def weights_hash(weights: Iterable[Array]) -> str:
    """Returns a hash of the weights' values. Their names and order do not affect it."""
    digests = sorted(hashlib.sha256(np.ascontiguousarray(each).data).digest() for each in weights if each.size)
    return hashlib.sha256(b"".join(digests)).hexdigest()[:16] if digests else ""
