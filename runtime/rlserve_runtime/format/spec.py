"""The file in which users describe a policy. See docs/adopt/spec.md and docs/check.md.

As a *contract* it says what an application relies on. As a *spec* it also tells an exporter what a graph
alone cannot. Every key is optional, and a key that is not known is an error.
"""

import json
import math
import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, Self

from rlserve_runtime.errors import InputError
from rlserve_runtime.format.manifest import Defaults, DType, Int32
from rlserve_runtime.format.processing import ActionProcessing, ModelWiring, ObservationProcessing, positions_of
from rlserve_runtime.support import limits, schema
from rlserve_runtime.support.config_files import plain_document, read_document
from rlserve_runtime.support.messages import brief
from rlserve_runtime.support.schema import Aliases, Bound, Count, Natural, Positive, SchemaError

SpecSource = str | os.PathLike[str] | Mapping[str, Any]

Reading = Literal["base_lin_vel", "base_ang_vel", "base_quat", "projected_gravity", "joint_pos", "joint_vel", "command"]
Target = Literal["joint_pos_target", "joint_vel_target", "joint_torque"]

PER_ELEMENT = (
    "labels", "units", "sizes", "start", "low", "high", "offset", "scale", "mean", "stddev", "log_stddev",
    "smoothing", "max_step", "stiffness", "damping",
)  # fmt: skip
"""The keys whose lists are in the order of `labels`."""

_DTYPE_ALIASES = Aliases(
    (("float", "float32"), ("double", "float64"), ("half", "float16"), ("int", "int64"), ("long", "int64"))
)


@dataclass(frozen=True, kw_only=True)
class EntrySpec:
    """The keys of a manifest entry, and the name of the model's tensor. A single value applies to every element.

    Attributes:
        order, model_order: Either `labels` is the model's order and `order` the caller's, or `labels` is the caller's
            and `model_order` the model's. A manifest has only the second form.
    """

    name: str | None = None
    tensor: str | None = None
    source: str | None = None
    path: tuple[str | Natural, ...] | None = None
    dtype: Annotated[DType, _DTYPE_ALIASES] | None = None
    shape: tuple[Count, ...] | None = None
    sizes: tuple[Count, ...] | None = None
    start: tuple[Int32, ...] | None = None
    low: tuple[Bound | None, ...] | None = None
    high: tuple[Bound | None, ...] | None = None
    labels: tuple[str, ...] | None = None
    units: tuple[str, ...] | None = None
    signal: str | None = None
    order: tuple[str, ...] | None = None
    model_order: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        limits.check_shape(self.shape or (), "it", SchemaError)
        if math.inf in (self.low or ()) or -math.inf in (self.high or ()):
            raise SchemaError("low is inf or high is -inf, which leaves no value. Swap their signs.")
        if self.order and self.model_order:
            raise SchemaError("order and model_order say the same thing in two ways. Remove one.")

    def in_callers_order(self) -> Self:
        return self._listed_in("order", "model_order")

    def in_models_order(self) -> Self:
        return self._listed_in("model_order", "order")

    def _listed_in(self, key: str, other: str) -> Self:
        """Returns the same entry with its lists in the order under `key`, and their former order under `other`."""
        if not (order := getattr(self, key)):
            return self
        labels = self.labels or ()
        if sorted(order) != sorted(labels) or len(set(labels)) < len(labels):
            odd = (Counter(order) - Counter(set(labels))) + (Counter(labels) - Counter(set(order)))
            raise InputError(
                f"In the entry {self.name!r}, {key} and labels must each have the same names once, but they differ "
                f"in {brief(sorted(odd))}. Give both."
            )
        positions = positions_of(order, labels)
        moved: dict[str, Any] = {
            name: tuple(values[i] for i in positions)
            for name in PER_ELEMENT
            if isinstance(values := getattr(self, name, None), tuple) and len(values) == len(labels)
        }
        moved |= {key: None, other: None if order == labels else labels}
        return replace(self, **moved)

    def lists(self, size: int) -> dict[str, Any]:
        """Returns the per-element keys that were given, in the form that a manifest uses."""
        given = {key: getattr(self, key) for key in ("sizes", "start", "low", "high", "units")}
        values = {key: value * size if len(value) == 1 else value for key, value in given.items() if value}
        for key in values.keys() & {"low", "high"}:
            values[key] = tuple(None if bound is None or math.isinf(bound) else bound for bound in values[key])
        return values | ({"labels": self.labels} if self.labels else {})


@dataclass(frozen=True, kw_only=True)
class ObservationSpec(ObservationProcessing, EntrySpec):
    signal: Reading | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        frames = (self.history or 1) + (self.delay or 0)
        limits.check_shape((frames, limits.size_of(self.shape or ())), "its history", SchemaError)
        if sum(map(bool, (self.feedback, self.from_, self.value))) > 1:
            raise SchemaError("feedback, from and value each say where it comes from. Keep one.")


@dataclass(frozen=True, kw_only=True)
class ActionSpec(ActionProcessing, EntrySpec):
    signal: Target | None = None
    kind: Literal["discrete", "continuous"] | None = None
    masked: bool | None = None
    distribution: Literal["deterministic", "gaussian", "tanh_gaussian", "beta", "implicit"] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        limits.ENTRY.check(sum(self.sizes or ()), "its mask", SchemaError)
        limits.check_shape((self.chunk or 1, limits.size_of(self.shape or ())), "its chunk", SchemaError)
        if 1 in (self.smoothing or ()):
            raise SchemaError("smoothing is 1, so the action would never move. Lower it.")


@dataclass(frozen=True, kw_only=True)
class Spec(ModelWiring):
    """A contract may state any of these keys.

    Attributes:
        recurrent: False if the application keeps no state between decisions.
        formats: The model formats that the application reads.
        trainer_version: A range, such as ">=1.2,<2".
        terms: The quantities inside a flat observation, in order.
        wrappers: The environment wrappers that change what the observations or actions mean.
        waivers: Maps a rule id to the reason why that rule's findings are accepted.
    """

    observations: tuple[ObservationSpec, ...] = ()
    actions: tuple[ActionSpec, ...] = ()
    extras: tuple[str, ...] = ()
    defaults: Defaults = field(default_factory=Defaults)
    control_period: Positive | None = None
    recurrent: bool | None = None
    formats: tuple[Count, ...] | None = None
    trainer: str | None = None
    trainer_version: str | None = None
    terms: tuple[str, ...] | None = None
    wrappers: tuple[str, ...] | None = None
    waivers: dict[str, str] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for role, entries in (("observations", self.observations), ("actions", self.actions)):
            limits.ENTRIES.check(len(entries), role, SchemaError)
            names = Counter(entry.name for entry in entries if entry.name is not None)
            if repeated := [name for name, count in names.items() if count > 1]:
                raise SchemaError(f"two {role} are named {repeated[0]!r}. Give each its own name.")
        try:
            json.dumps(self.metadata, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise SchemaError(f"metadata must be plain JSON data: {error}. Put dates in quotes.") from None

    def in_callers_order(self) -> Self:
        """Returns the spec with each entry in the form that a manifest records."""
        return replace(
            self,
            observations=tuple(each.in_callers_order() for each in self.observations),
            actions=tuple(each.in_callers_order() for each in self.actions),
        )


def read_spec(source: SpecSource, what: str = "spec") -> Spec:
    """Reads a spec from a TOML or JSON file, or from a dict, in which numpy arrays may replace lists."""
    if not isinstance(source, Mapping | str | os.PathLike):
        raise InputError(f"A {what} is a path or a dict, not a {type(source).__name__}.")
    document = plain_document(source, what) if isinstance(source, Mapping) else read_document(source, what)
    try:
        return schema.parse(Spec, document, by_hand=True)
    except SchemaError as error:
        raise InputError(f"In the {what}{'' if isinstance(source, Mapping) else f' {source}'}, {error}") from None
