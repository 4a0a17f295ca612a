"""Works out from a spec which of a model's tensors is what. It knows shapes only, so any framework can use it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from rlserve_exporters.blueprint import Head
from rlserve_runtime.errors import InputError
from rlserve_runtime.manifest import Action, Entry, State, tensor_keys
from rlserve_runtime.schema import SchemaError, suggest
from rlserve_runtime.spec import ActionSpec, EntrySpec, ObservationSpec, Spec

Shapes = Mapping[str, tuple[int, ...]]
"""A model's inputs or outputs by name, without the batch axis."""

E = TypeVar("E", bound=Entry)


@dataclass(frozen=True)
class Feed:
    """One part of a model's input: an observation, or the previous action when `spec.feedback` is set.

    Attributes:
        earlier: The state that keeps its earlier frames, when `spec.history` is above 1.
    """

    spec: ObservationSpec
    source: str
    entry: Entry
    earlier: State | None


@dataclass(frozen=True)
class Tap:
    """The columns of a model's output from which one head's parameters come."""

    spec: ActionSpec
    head: Head
    source: str
    start: int
    count: int


def plan_feeds(spec: Spec, declared: Shapes) -> list[Feed]:
    """The parts of each model input, in order.

    Args:
        declared: The inputs whose shapes the model states, which may be none.
    """
    specs = spec.observations or (ObservationSpec(),)
    actions = dict(zip(_names("action", "action", spec.actions), spec.actions, strict=True))
    names = _names("observation", "obs", specs)
    free = [key for key in declared if key not in {each.source for each in spec.state} | set(spec.constants)]
    sources = [_source(each, name, free) for each, name in zip(specs, names, strict=True)]
    nested = sum(each.feedback is None for each in specs) > 1
    feeds = []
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
        entry = _entry(Entry, "observation", each, name, key, shape, nested)
        _check_lengths("observation", entry, mean=each.mean, stddev=each.stddev)
        earlier = None
        if each.history and each.history > 1:
            frames = (each.history - 1, *shape)
            earlier = State(name=f"{name}_history", tensor=f"{key}_history", shape=frames)
        feeds.append(Feed(each, source, entry, earlier))
    return feeds


def plan_taps(spec: Spec, feeds: Sequence[Feed], outputs: Shapes) -> list[Tap]:
    if not spec.actions:
        raise InputError(
            "The spec has no actions. Add an [[actions]] entry with kind = 'discrete' and sizes, "
            "or kind = 'continuous' and a distribution."
        )
    names = _names("action", "action", spec.actions)
    free = [key for key in outputs if key not in {each.next for each in spec.state} | set(spec.extras)]
    sources = [_source(each, name, free) for each, name in zip(spec.actions, names, strict=True)]
    taps: list[Tap] = []
    used = dict.fromkeys(sources, 0)
    for each, name, key, source in zip(spec.actions, names, tensor_keys(names), sources, strict=True):
        width = math.prod(outputs[require_key("output", source, outputs)])
        blocks = _blocks(each, name)
        shape = each.shape
        if shape is None and each.sizes:
            shape = _branch_shape(each.sizes)
        elif shape is None and sources.count(source) == 1:
            shape = outputs[source] if blocks == 1 else (max(1, width // 2),)
        if shape is None:
            raise InputError(f"Action {name!r} shares the output {source!r}, so the spec must give its shape.")
        kind = "discrete" if each.sizes else "continuous"
        own = {"kind": kind, "masked": bool(each.masked), "distribution": each.distribution}
        action = _entry(Action, "action", each, name, key, shape, len(names) > 1, **own)
        _check_lengths(
            "action",
            action,
            scale=each.scale,
            offset=each.offset,
            stddev=each.stddev,
            log_stddev=each.log_stddev,
        )
        fed_back = [feed for feed in feeds if feed.spec.feedback == name]
        for feed in fed_back:
            if feed.entry.size != action.size:
                raise InputError(
                    f"Observation {feed.entry.name!r} has {feed.entry.size} elements, "
                    f"but the action {name!r} that it feeds back has {action.size}. Correct its shape."
                )
        head = Head(action, each.clip, each.scale, each.offset, tuple(f.entry.tensor for f in fed_back))
        head = head if action.sizes else head.with_true_bounds()
        taps.append(Tap(each, head, source, used[source], blocks * head.width))
        used[source] += blocks * head.width
    for source, count in used.items():
        if count != math.prod(outputs[source]):
            raise InputError(
                f"The model's output {source!r} has {math.prod(outputs[source])} columns, but the spec's actions "
                f"take {count}. Check their sizes and shapes; a Gaussian with no stddev key, or a Beta, takes "
                "two columns for each element."
            )
    return taps


def require_key(role: str, key: str, known: Mapping[str, Any]) -> str:
    if key not in known:
        raise InputError(f"The model has no {role} named {key!r}. Its {role}s are: {', '.join(map(repr, known))}.")
    return key


def _names(role: str, lone: str, specs: Sequence[EntrySpec]) -> list[str]:
    if len(specs) > 1 and not all(each.name for each in specs):
        raise InputError(f"The spec has several {role}s, so each needs a name.")
    return [each.name or lone for each in specs]


def _source(spec: EntrySpec, name: str, candidates: Sequence[str]) -> str:
    """With no `source`: the one tensor that is not spoken for, or else the entry's own name."""
    return spec.source or (candidates[0] if len(candidates) == 1 else name)


def _branch_shape(sizes: tuple[int, ...]) -> tuple[int, ...]:
    return () if len(sizes) == 1 else (len(sizes),)


def _fed_back_shape(
    action: ActionSpec, sharing: Sequence[ObservationSpec], declared: tuple[int, ...] | None
) -> tuple[int, ...] | None:
    """From the action's own keys, or else from the columns that the source's other entries leave."""
    if action.shape is not None or action.sizes:
        return (math.prod(action.shape) if action.shape is not None else len(action.sizes or ()),)
    unknown = [each for each in sharing if each.shape is None]
    if declared is None or len(unknown) > 1:
        return None
    known = sum(math.prod(each.shape) * (each.history or 1) for each in sharing if each.shape is not None)
    return (max(1, (math.prod(declared) - known) // (unknown[0].history or 1)),)


def _blocks(spec: ActionSpec, name: str) -> int:
    """How many blocks of columns the action's source holds: 2 for mean then stddev, or alpha then beta."""
    spreads = [key for key in ("stddev", "log_stddev") if getattr(spec, key) is not None]
    if spec.kind == "discrete" or spec.sizes:
        misplaced = [key for key in ("distribution", "clip", "scale", "offset", "low", "high") if getattr(spec, key)]
        if not spec.sizes:
            raise InputError(f"Action {name!r} is discrete, so the spec must give its sizes, such as sizes = [4].")
        if spec.kind == "continuous" or misplaced or spreads:
            key = [*misplaced, *spreads, "kind = 'continuous'"][0]
            raise InputError(f"Action {name!r} has sizes, so it is discrete and cannot have {key}. Remove one.")
        return 1
    if spec.probabilities:
        raise InputError(f"Action {name!r} has probabilities, so the spec must give its sizes, such as sizes = [4].")
    if spec.distribution is None:
        raise InputError(
            f"The spec must say what action {name!r} is: sizes for a discrete one, or a distribution "
            "('deterministic', 'gaussian', 'tanh_gaussian' or 'beta') for a continuous one."
        )
    if len(spreads) > spec.distribution.endswith("gaussian"):
        raise InputError(f"Action {name!r} is {spec.distribution}, and cannot also have {spreads[-1]}. Remove it.")
    if spec.scale and not np.all(np.array(spec.scale, np.float32)):
        raise InputError(f"Action {name!r} has a scale of 0, which has no density. Fix it with low and high.")
    return 1 if spreads or spec.distribution == "deterministic" else 2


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
        return cls(name=name, tensor=spec.tensor or key, path=path, dtype=dtype, shape=shape, **lists, **own)
    except SchemaError as error:
        raise InputError(f"In the spec's {role} {name!r}, {error}") from None


def _check_lengths(role: str, entry: Entry, **lists: Any) -> None:
    for key, values in lists.items():
        if isinstance(values, tuple) and len(values) not in (1, entry.size):
            raise InputError(
                f"In the spec's {role} {entry.name!r}, {key} has {len(values)} values. "
                f"Give one, or one for each of its {entry.size} elements."
            )
