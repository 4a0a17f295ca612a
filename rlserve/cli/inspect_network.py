"""The tables of `inspect` that follow each reading to the network's columns, and its outputs to the targets."""

from collections.abc import Iterator, Sequence
from typing import Any

from rlserve_runtime.format.columns import Columns, columns_of
from rlserve_runtime.format.manifest import Action, Entry, Manifest, NetworkRecord, Observation
from rlserve_runtime.format.processing import CLOCK, ENCODER, HistorySpec

Rows = list[Sequence[object]]

_LISTED = 3  # A longer list of values is left to the table of elements.
_OBSERVATION_KEYS = ("low", "high", "offset", "scale", "mean", "stddev")
_ACTION_KEYS = ("scale", "offset", "smoothing", "max_step", "low", "high", "stiffness", "damping")


def network_tables(manifest: Manifest) -> Iterator[Rows]:
    """Yields nothing for a network that takes the caller's one observation whole, and has no robot's signals."""
    network = manifest.network
    everything: list[Observation | Action] = [*manifest.observations, *manifest.actions]
    if not network or not (len(network.inputs) > 1 or any(each.signal or each.model_order for each in everything)):
        return
    by_name = {entry.name: entry for entry in (*manifest.observations, *network.feedback)}
    fed = [by_name[name] for name in network.inputs if name in by_name and not by_name[name].indirect]
    if not fed:
        return
    yield [
        ("NETWORK", "COLUMNS", "TERM", "FROM", "STEPS, IN ORDER"),
        *_inputs(fed, network),
        *_outputs(manifest.actions),
    ]
    orders = {None, *(action.model_order for action in manifest.actions)}  # The actions' tables show these.
    for entry in (each for each in fed if each.labels and not each.is_internal):
        if entry.model_order not in orders or _has_long_list(entry, _OBSERVATION_KEYS):
            yield _elements(entry, _OBSERVATION_KEYS)
    for action in manifest.actions:
        if action.labels and not action.sizes and (action.model_order or _has_long_list(action, _ACTION_KEYS)):
            yield _elements(action, _ACTION_KEYS)


def _inputs(entries: Sequence[Observation], network: NetworkRecord) -> Iterator[Sequence[object]]:
    for source in dict.fromkeys(entry.source for entry in entries):
        for each in columns_of([entry for entry in entries if entry.source == source], network.history):
            steps = _observation_steps(each.entry, network.history or HistorySpec())
            yield source, _span(each), each.entry.name, _origin(each.entry), ", ".join(steps)


def _outputs(actions: Sequence[Action]) -> Iterator[Sequence[object]]:
    for source in dict.fromkeys(action.source for action in actions):
        start = 0
        for action in (each for each in actions if each.source == source):
            is_paired = action.distribution not in (None, "deterministic", "implicit") and (
                action.stddev or action.log_stddev
            ) in (
                None,
                source,
            )
            count = action.choices or action.size * (1 + is_paired)
            yield source, _range(start, count), action.name, "the network", ", ".join(_action_steps(action))
            start += count


def _range(start: int, count: int) -> str:
    return f"{start}-{start + count - 1}" if count > 1 else str(start)


def _span(columns: Columns) -> str:
    size, frames = columns.entry.size, columns.entry.history or 1
    if frames == 1 or columns.stride == size:
        return _range(columns.start, size * frames)
    return f"{_range(columns.start, size)}, every {columns.stride}"


def _origin(entry: Observation) -> str:
    if entry.feedback:
        return f"the last output for {entry.feedback}"
    if entry.from_ == CLOCK:
        return f"sine and cosine, period {entry.period:g} s"
    if entry.value:
        return f"constant {_values(entry.value, len(entry.value))}"
    return "the encoder" if entry.from_ == ENCODER else entry.from_ or "the caller"


def _observation_steps(entry: Observation, history: HistorySpec) -> Iterator[str]:
    if entry.stand_below:
        yield f"0 at a command below {entry.stand_below:g}"
    if entry.outside:
        yield f"{'clip to' if entry.outside == 'clip' else 'refuse outside'} {_bounds(entry)}"
    yield from _steps(
        entry, {"offset": "- {}", "scale": "* {}", "mean": "- {}", "stddev": "/ {}", "clip": "clip to +-{}"}
    )
    yield from ["reorder"] * bool(entry.model_order) + [f"delay by {entry.delay}"] * bool(entry.delay)
    if (entry.history or 1) > 1:
        yield f"{entry.history} frames ({(history.order or 'oldest_first').replace('_', ' ')})"


def _action_steps(action: Action) -> Iterator[str]:
    yield from ["reorder"] * bool(action.model_order)
    if action.chunk:
        way = "queue" if action.ensemble is None else f"ensemble ({action.ensemble:g})"
        yield f"{way} {action.execute or action.chunk} of {action.chunk} steps"
    yield from _steps(action, {"clip": "clip to +-{}", "scale": "* {}", "offset": "+ {}"})
    yield from [f"+ {action.relative_to}"] * bool(action.relative_to)
    yield from [f"clip to {_bounds(action)}"] * bool(action.low or action.high)
    yield from _steps(action, {"smoothing": "smooth by {}", "max_step": "move by at most {}"})


def _steps(entry: Entry, forms: dict[str, str]) -> Iterator[str]:
    for key, form in forms.items():
        if (value := getattr(entry, key)) is not None:
            yield form.format(_values(value if isinstance(value, tuple) else (value,)) or key)


def _bounds(entry: Entry) -> str:
    low, high = (_values(each or (None,)) for each in (entry.low, entry.high))
    return f"{low}..{high}" if low and high else "low..high"


def _values(values: Sequence[float | None], most: int = _LISTED) -> str:
    """Returns "" for a list that is too long to show."""
    texts = [_number(each) for each in values]
    return texts[0] if len(set(texts)) == 1 else f"[{', '.join(texts)}]" if len(texts) <= most else ""


def _number(value: float | None) -> str:
    return "none" if value is None else f"{value:.6g}"


def _has_long_list(entry: Entry, keys: Sequence[str]) -> bool:
    return any(not _values(getattr(entry, key) or (0,)) for key in keys)


def _elements(entry: Observation | Action, keys: Sequence[str]) -> Rows:
    """Lists the elements in the network's order, which is a config's, with each one's place in the caller's array."""
    labels = list(entry.labels or ())
    lists: dict[str, Any] = {key: values for key in keys if (values := getattr(entry, key))}
    rows: Rows = [(entry.name, "NETWORK", "CALLER", *map(str.upper, lists))]
    for column, position in enumerate(map(labels.index, entry.model_order) if entry.model_order else range(entry.size)):
        numbers = (_number(values[position % len(values)]) for values in lists.values())
        rows.append((f"  {labels[position]}", column, position, *numbers))
    return rows
