"""Maps a spec's entries to a model's inputs and outputs. It uses only shapes, so it works for any framework."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from rlserve_exporters.description import after_sampling, chunks, links
from rlserve_exporters.description.annotation import check_lengths, with_policy_keys
from rlserve_exporters.description.blueprint import PARAMETERS, STARTED, Blueprint, Head
from rlserve_exporters.description.signals import BASE_SIZES, completed_by_signals
from rlserve_runtime.errors import InputError
from rlserve_runtime.format.manifest import (
    PARAMS,
    PROBS,
    Action,
    Entry,
    NetworkRecord,
    Observation,
    State,
    TensorType,
    tensor_keys,
)
from rlserve_runtime.format.processing import (
    CLOCK,
    ENCODER,
    ActionProcessing,
    HistorySpec,
    ObservationProcessing,
    StateSpec,
)
from rlserve_runtime.format.spec import ActionSpec, EntrySpec, ObservationSpec, Spec
from rlserve_runtime.format.versions import VERSION_VARIABLES
from rlserve_runtime.support.arrays import Array
from rlserve_runtime.support.messages import suggest
from rlserve_runtime.support.schema import SchemaError

Shapes = Mapping[str, tuple[int, ...]]
"""A model's inputs or outputs by name, without the batch axis."""

E = TypeVar("E", bound=Entry)

_RESERVED = ("log_prob", "noise", "temperature", "epsilon", *VERSION_VARIABLES)
_CONTINUOUS_KEYS = (
    "distribution", "clip", "scale", "offset", "low", "high", "model_order", "relative_to", "smoothing", "max_step",
)  # fmt: skip


@dataclass(frozen=True)
class InputTerm:
    """One part of a model's input: an observation, or a value that the policy fills in itself.

    Attributes:
        source: The model's input. It is empty for an indirect entry.
        earlier: The state that keeps its earlier frames, if it has a history or a delay.
        picks: The elements that it takes from its origin, or None for all of them in order.
    """

    spec: ObservationSpec
    source: str
    entry: Observation
    earlier: State | None
    picks: list[int] | None


@dataclass(frozen=True)
class OutputSlice:
    """The columns of a model's output from which one head's parameters come."""

    spec: ActionSpec
    head: Head
    source: str
    start: int
    count: int


@dataclass(frozen=True)
class StateBinding:
    """A state entry that the model itself reads and writes.

    Attributes:
        shape: The shape of each of its tensors.
    """

    spec: StateSpec
    entry: State
    shape: tuple[int, ...]

    def is_window(self, given: tuple[int, ...]) -> bool:
        """Whether an output of this shape is only the state's newest row, which replaces the oldest."""
        return len(self.shape) > 1 and self.shape[0] > 1 and math.prod(given) == math.prod(self.shape[1:])


@dataclass(frozen=True)
class Inputs:
    """Describes how a model's inputs are built from observations and state."""

    spec: Spec
    terms: list[InputTerm]
    memory: list[StateBinding]

    @property
    def history(self) -> HistorySpec:
        return (self.spec.history or HistorySpec()).with_defaults()

    @property
    def observations(self) -> tuple[Observation, ...]:
        return tuple(term.entry for term in self.terms if not term.spec.is_internal)

    @property
    def fed(self) -> list[InputTerm]:
        """The terms that the model takes."""
        return [term for term in self.terms if not term.spec.indirect]

    @property
    def state(self) -> tuple[State, ...]:
        histories = [term.earlier for term in self.terms if term.earlier]
        fed_back = [term.entry for term in self.terms if term.spec.feedback]
        clocks = [term.entry for term in self.terms if term.spec.from_ == CLOCK]
        repeats = histories and self.history.start == "repeat"
        is_filtered = any(each.is_filtered for each in self.spec.actions)
        return (
            *(each.entry for each in self.memory),
            *histories,
            *(State(name=entry.name, tensor=entry.tensor, shape=(entry.size,)) for entry in fed_back),
            *(State(name=entry.name, tensor=entry.tensor, shape=(1,)) for entry in clocks),
            *([STARTED] if repeats or is_filtered or any(each.spec.initial for each in self.memory) else []),
        )


@dataclass(frozen=True)
class Outputs:
    """Describes how actions and extras are read from a model's outputs.

    Attributes:
        extras: The model's output and the policy's shape, for each extra that the model supplies.
    """

    shapes: Shapes
    slices: list[OutputSlice]
    extras: dict[str, tuple[str, tuple[int, ...]]]

    @property
    def actions(self) -> list[Action]:
        return [output_slice.head.action for output_slice in self.slices]


def plan_inputs(spec: Spec, declared: Shapes) -> Inputs:
    """Maps the spec's observations and state to the model's inputs.

    Args:
        declared: The inputs whose shapes the model states, which may be none.
    """
    spec = completed_by_signals(spec).in_callers_order()
    inputs = Inputs(spec, _plan_terms(spec, declared), _plan_memory(spec, declared))
    if not (inputs.observations and inputs.fed):
        raise InputError(
            "The spec has no observation but fed-back actions and derived terms. Add an [[observations]] entry."
        )
    return inputs


def plan_outputs(inputs: Inputs, shapes: Shapes) -> Outputs:
    spec = inputs.spec
    for name in spec.extra_sources.keys() - set(spec.extras):
        raise InputError(f"extra_sources has {name!r}, which is not among the spec's extras. Add it to them.")
    slices = _plan_slices(spec, inputs.terms, shapes)
    extras = {}
    for name in filter(is_own, spec.extras):
        source = require_key("output", spec.extra_sources.get(name, name), shapes)
        # A `Dense(1)` value head gives `[B, 1]`; one number for each row is `[B]` in every policy.
        extras[name] = source, () if shapes[source] == (1,) else shapes[source]
    outputs = Outputs(shapes, slices, extras)
    links.check_actions(outputs.actions, inputs.observations)
    return outputs


def blueprint_of(inputs: Inputs, outputs: Outputs) -> Blueprint:
    spec = inputs.spec
    network = NetworkRecord(
        inputs=tuple(term.entry.name for term in inputs.terms),
        feedback=tuple(term.entry for term in inputs.terms if term.spec.is_internal),
        state=tuple(replace(each.spec, shape=each.shape) for each in inputs.memory),
        history=inputs.history if any(term.earlier for term in inputs.terms) or spec.history else None,
        constants=spec.constants,
        noise=spec.noise,
        extra_sources=spec.extra_sources,
    )
    blueprint = Blueprint(
        observations=inputs.observations,
        heads=tuple(output_slice.head for output_slice in outputs.slices),
        state=(*inputs.state, *chunks.state_of(outputs.actions), *after_sampling.state_of(outputs.actions)),
        extras={name: TensorType("float32", shape) for name, (_, shape) in outputs.extras.items()},
        network=network,
        typical={term.entry.name: _typical(term.spec) for term in inputs.terms},
    )
    try:
        return with_policy_keys(blueprint, spec)
    except SchemaError as error:
        raise InputError(f"In the spec, {error}") from None


def require_fit(key: str, declared: tuple[int, ...], given: tuple[int, ...], terms: Sequence[InputTerm] = ()) -> None:
    """Raises unless `given` fits the declared shape. Only a flat vector is reshaped, as other layouts are ambiguous."""
    layout, wanted = ([size for size in shape if size > 1] for shape in (given, declared))
    if math.prod(declared) != math.prod(given) or (len(layout) > 1 and layout != wanted):
        sizes = [f"{x.entry.name} {x.entry.size}" + f" x {x.spec.history}" * bool(x.spec.history) for x in terms]
        parts = f": {', '.join(sizes)}" if len(terms) > 1 else ""
        advice = "Correct the shapes of the entries with that source, or check that the two come from the same run."
        if math.prod(declared) == math.prod(given) and any(each.spec.history for each in terms):
            advice = "Its frames are joined along the last axis. For the first, write layout = 'by_frame' in [history]."
        raise InputError(
            f"The model's input {key!r} has shape {list(declared)}, but the spec gives it {list(given)}{parts}. "
            + advice
        )


def unfed(key: str) -> InputError:
    return InputError(
        f"Nothing in the spec feeds the model's input {key!r}. "
        "Name it as the source of an observation or state, or under constants."
    )


def _plan_memory(spec: Spec, declared: Shapes) -> list[StateBinding]:
    memory = []
    if len({each.name for each in spec.state}) < len(spec.state):
        raise InputError("Two states share a name. Give each its own: a Keras layer's own state is named 'memory'.")
    for each, key in zip(spec.state, tensor_keys(each.name for each in spec.state), strict=True):
        known = {source: declared[require_key("input", source, declared)] for source in each.source if declared}
        shape = known.get(each.source[0]) if each.shape is None else each.shape
        if shape is None:
            raise InputError(f"The spec must give the shape of state {each.name!r}, such as shape = [64].")
        for source, theirs in known.items():
            if math.prod(theirs) != math.prod(shape):
                require_fit(source, theirs, shape)
        stacked = (len(each.source), *shape) if len(each.source) > 1 else shape
        if each.initial and len(each.initial) not in (1, math.prod(stacked)):
            raise InputError(
                f"In the spec's state {each.name!r}, initial has {len(each.initial)} values. "
                f"Give one, or one for each of its {math.prod(stacked)} elements."
            )
        memory.append(StateBinding(each, State(name=each.name, tensor=key, shape=stacked), shape))
    return memory


def is_own(extra: str) -> bool:
    """Whether the model supplies this extra. The sampler always offers `params__X` and `probs__X`."""
    if extra.startswith((PARAMS, PROBS)):
        return False
    if extra in _RESERVED or "__" in extra or not re.fullmatch("[a-z0-9_]+", extra):
        raise InputError(
            f"An extra cannot be named {extra!r}. Spell it in [a-z0-9_], with no double underscore, and avoid "
            f"{', '.join(_RESERVED[:4])}; extra_sources can name the model's output."
        )
    return True


def _plan_terms(spec: Spec, declared: Shapes) -> list[InputTerm]:
    """Returns the parts of each model input, in order."""
    specs = spec.observations or (ObservationSpec(),)
    actions = dict(zip(_names("action", "action", spec.actions), spec.actions, strict=True))
    names = _names("observation", "obs", specs)
    taken = {key for each in spec.state for key in each.source} | set(spec.constants)
    taken |= {ENCODER for each in specs if each.from_ == ENCODER}
    free = [key for key in declared if key not in taken]
    if len(set(names)) < len(names):
        raise InputError("Two observations have the same signal and no name. Give each its own.")
    entries = links.with_implied_shapes(dict(zip(names, specs, strict=True)), spec.control_period)
    specs = tuple(entries.values())
    sources = ["" if each.indirect else source_of(each, name, free) for name, each in entries.items()]
    nested = sum(not each.is_internal for each in specs) > 1
    terms = []
    for each, name, key, source in zip(specs, names, tensor_keys(names), sources, strict=True):
        shape = each.shape
        if each.feedback and each.feedback not in actions:
            raise InputError(f"feedback names {each.feedback!r}, not an action. {suggest(each.feedback, actions)}")
        if shape is None and each.feedback:
            sharing = [other for other, key in zip(specs, sources, strict=True) if key == source]
            shape = _fed_back_shape(actions[each.feedback], sharing, declared.get(source))
        elif shape is None and each.sizes:
            shape = _branch_shape(each.sizes)
        elif shape is None and sources.count(source) == 1 and not each.history:
            shape = declared.get(source)
        if shape is None:
            raise InputError(f"The spec must give the shape of observation {name!r}, such as shape = [4].")
        own = {key: getattr(each, key) for key in vars(ObservationProcessing())} | {"source": source or each.source}
        entry = _entry(Observation, "observation", each, name, key, shape, nested, **own)
        if each.outside and not (each.low or each.high):
            raise InputError(f"Observation {name!r} has outside = {each.outside!r}, so it needs its low or high.")
        count = (each.history or 1) + (each.delay or 0) - 1
        earlier = State(name=f"{name}_history", tensor=f"{key}_history", shape=(count, *shape)) if count else None
        terms.append(InputTerm(each, source, entry, earlier, links.picks_of(each, entries, actions)))
    return terms


def require_actions(spec: Spec) -> None:
    if not spec.actions:
        raise InputError(
            "The spec has no actions. Add an [[actions]] entry with kind = 'discrete' and sizes, "
            "or kind = 'continuous' and a distribution."
        )


def _plan_slices(spec: Spec, terms: Sequence[InputTerm], outputs: Shapes) -> list[OutputSlice]:
    require_actions(spec)
    names = _names("action", "action", spec.actions)
    taken = {key for each in spec.state for key in each.next} | {*spec.extras, *spec.extra_sources.values()}
    free = [key for key in outputs if key not in taken]
    sources = [source_of(each, name, free) for each, name in zip(spec.actions, names, strict=True)]
    slices: list[OutputSlice] = []
    used = dict.fromkeys(sources, 0)
    for each, name, key, source in zip(spec.actions, names, tensor_keys(names), sources, strict=True):
        width = math.prod(step := _step_shape(each, name, source, outputs[require_key("output", source, outputs)]))
        blocks = _blocks(each, name, source)
        shape = each.shape
        if shape is None and each.sizes:
            shape = _branch_shape(each.sizes)
        elif shape is None and sources.count(source) == 1:
            shape = step if blocks == 1 else (max(1, width // 2),)
        if shape is None:
            raise InputError(f"Action {name!r} shares the output {source!r}, so the spec must give its shape.")
        kind = "discrete" if each.sizes else "continuous"
        own = {key: getattr(each, key) for key in vars(ActionProcessing())} | {"source": source}
        own |= {"kind": kind, "masked": bool(each.masked), "distribution": each.distribution}
        action = _entry(Action, "action", each, name, key, shape, len(names) > 1, **own)
        fed_back = [term for term in terms if term.spec.feedback == name]
        for term in fed_back:
            if term.entry.size != action.size:
                raise InputError(
                    f"Observation {term.entry.name!r} has {term.entry.size} elements, "
                    f"but the action {name!r} that it feeds back has {action.size}. Correct its shape."
                )
        feedback = tuple(term.entry.tensor for term in fed_back)
        head = Head(action, each.clip, each.scale, each.offset, feedback, bool(each.greedy))
        head = head if action.sizes else head.with_true_bounds()
        count = action.size if each.binary else blocks * head.width
        slices.append(OutputSlice(each, head, source, used[source], count))
        used[source] += count
    for source, count in used.items():
        count *= next(each.spec.chunk or 1 for each in slices if each.source == source)
        if count != math.prod(outputs[source]):
            raise InputError(
                f"The model's output {source!r} has {math.prod(outputs[source])} columns, but the spec's actions "
                f"take {count}. Check their sizes and shapes; a Gaussian with no stddev key, or a Beta, takes "
                "two columns for each element."
            )
    return slices


def _step_shape(spec: ActionSpec, name: str, source: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Returns the shape of one step of an output. A chunk is `[steps, ...]`, or that flattened."""
    if not spec.chunk:
        return shape
    axes = [size for size in shape if size > 1]
    if math.prod(shape) % spec.chunk or (len(axes) > 1 and spec.chunk not in (1, axes[0])):
        raise InputError(
            f"Action {name!r} has a chunk of {spec.chunk} steps, but the model's output {source!r} has shape "
            f"{list(shape)}. The steps must be its first axis."
        )
    return (math.prod(shape) // spec.chunk,)


def require_key(role: str, key: str, known: Mapping[str, Any]) -> str:
    if key not in known:
        raise InputError(f"The model has no {role} named {key!r}. Its {role}s are: {', '.join(map(repr, known))}.")
    return key


def _names(role: str, default_name: str, specs: Sequence[EntrySpec]) -> list[str]:
    if len(specs) > 1 and not all(each.name for each in specs):
        raise InputError(f"The spec has several {role}s, so each needs a name.")
    return [each.name or default_name for each in specs]


def source_of(spec: EntrySpec, name: str, candidates: Sequence[str]) -> str:
    """Returns the entry's `source`. The default is the only unclaimed tensor, or else the entry's own name."""
    return spec.source or (candidates[0] if len(candidates) == 1 else name)


def _branch_shape(sizes: tuple[int, ...]) -> tuple[int, ...]:
    return () if len(sizes) == 1 else (len(sizes),)


def _fed_back_shape(
    action: ActionSpec, sharing: Sequence[ObservationSpec], declared: tuple[int, ...] | None
) -> tuple[int, ...] | None:
    """Infers a fed-back action's shape from the action's spec, or else from the input's remaining columns."""
    if action.shape is not None or action.sizes:
        return (math.prod(action.shape) if action.shape is not None else len(action.sizes or ()),)
    unknown = [each for each in sharing if each.shape is None]
    if declared is None or len(unknown) > 1:
        return None
    known = sum(math.prod(each.shape) * (each.history or 1) for each in sharing if each.shape is not None)
    return (max(1, (math.prod(declared) - known) // (unknown[0].history or 1)),)


def _blocks(spec: ActionSpec, name: str, source: str) -> int:
    """How many blocks of columns the action's source holds: 2 for mean then stddev, or alpha then beta."""
    spreads = [key for key in ("stddev", "log_stddev") if getattr(spec, key) is not None]
    if spec.kind == "discrete" or spec.sizes:
        misplaced = [key for key in _CONTINUOUS_KEYS if getattr(spec, key)]
        if not spec.sizes:
            raise InputError(f"Action {name!r} is discrete, so the spec must give its sizes, such as sizes = [4].")
        if spec.kind == "continuous" or misplaced or spreads:
            key = [*misplaced, *spreads, "kind = 'continuous'"][0]
            raise InputError(f"Action {name!r} has sizes, so it is discrete and cannot have {key}. Remove one.")
        if spec.binary and set(spec.sizes) != {2}:
            raise InputError(f"Action {name!r} is binary, so each of its sizes must be 2.")
        return 1
    for key in ("probabilities", "binary", "greedy", "mask"):
        if getattr(spec, key):
            raise InputError(f"Action {name!r} has {key}, so the spec must give its sizes, such as sizes = [4].")
    if spec.distribution is None:
        raise InputError(
            f"The spec must say what action {name!r} is: sizes for a discrete one, or a distribution "
            f"({', '.join(map(repr, filter(None, PARAMETERS)))}) for a continuous one."
        )
    if len(spreads) > ("stddev" in PARAMETERS[spec.distribution]):
        raise InputError(f"Action {name!r} is {spec.distribution}, and cannot also have {spreads[-1]}. Remove it.")
    if spec.scale and not np.all(np.array(spec.scale, np.float32)):
        raise InputError(f"Action {name!r} has a scale of 0, which has no density. For a constant, use low and high.")
    if source in (spec.stddev, spec.log_stddev):
        return 2
    return 1 if spreads or len(PARAMETERS[spec.distribution]) == 1 else 2


def _entry(
    cls: type[E],
    role: str,
    spec: EntrySpec,
    name: str,
    key: str,
    shape: tuple[int, ...],
    nested: bool,
    **own: Any,
) -> E:
    lists = spec.lists(math.prod(shape))
    if spec.sizes:
        lists.setdefault("start", (0,) * len(lists["sizes"]))
    path = spec.path if spec.path is not None else (name,) * nested
    dtype = spec.dtype or ("int64" if spec.sizes else "float32")
    try:
        entry = cls(
            name=name,
            tensor=spec.tensor or key,
            path=path,
            dtype=dtype,
            shape=shape,
            signal=spec.signal,
            **lists,
            **own,
        )
    except SchemaError as error:
        raise InputError(f"In the spec's {role} {name!r}, {error}") from None
    check_lengths(role, entry, own)
    if entry.size != BASE_SIZES.get(spec.signal or "", entry.size):
        raise InputError(f"The spec's {role} {name!r} has {entry.size} elements, which is not a {spec.signal}.")
    return entry


def _typical(spec: ObservationSpec) -> tuple[Array, Array]:
    """The mean and stddev of the raw values that reach the network as standard normal ones."""
    scale = np.array([each or 1.0 for each in spec.scale or (1.0,)])
    return np.array(spec.offset or 0.0) + np.array(spec.mean or 0.0) / scale, np.array(spec.stddev or 1.0) / np.abs(
        scale
    )
