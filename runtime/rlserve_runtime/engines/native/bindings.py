"""Says what each port of a plan is bound to in an `act` call: an argument, the state, the noise or a result."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rlserve_runtime.compiler.graph import Port
from rlserve_runtime.engines.decision import Decision, Origin, Results, unknown_log_prob
from rlserve_runtime.engines.native import _core
from rlserve_runtime.format.manifest import ACTION, MASK, NEXT_STATE, OBSERVATION, STATE, Action, Manifest
from rlserve_runtime.format.nesting import layout_of, pack
from rlserve_runtime.support.arrays import Array

_KINDS = ("float32", "float64", "bool", "uint8", "int8", "int32", "int64")  # As in c/run.h.
_FIELDS = ("action", "log_prob", "extras", "_origin", "seed", "id", "t")
_TOOLKIT = (np.ndarray, np.empty, np.int64, Decision, tuple(getattr(Decision, name) for name in _FIELDS))


def _kinds(*names: str) -> int:
    return sum(1 << _KINDS.index(name) for name in names)


# The dtypes for which conversion to float32, followed by the plan's checks, accepts the same values as inputs.py.
_ACCEPTED = {"float32": _kinds(*_KINDS), "uint8": _kinds("bool", "uint8"), "int32": _kinds(*_KINDS[2:])}
_MASKS = _kinds("float32", *_KINDS[2:])


class Binding(NamedTuple):
    """The fields are those of a Binding in c/act.c."""

    role: str
    position: int = 0
    kinds: int = 0
    shape: tuple[int, ...] = ()
    maker: Any = None
    now: Array | None = None
    next: Array | None = None


class Bindings:
    """One program's bindings, for single agents or for groups. Its outputs must be the results, and then the state."""

    def __init__(self, manifest: Manifest, inputs: Sequence[Port], outputs: Sequence[Port], unbatched: bool) -> None:
        self._origin, self._inputs, self._outputs = Origin(manifest.id, manifest.actions), inputs, outputs
        arguments = [name for prefix in (OBSERVATION, MASK) for name in manifest.inputs if name.startswith(prefix)]
        positions = {name: position for position, name in enumerate([*arguments, *manifest.sampling])}
        given = {port.name: _argument(port, positions[port.name]) for port in inputs if port.name in positions}
        self._arguments = 1 + max(each.position for each in given.values())

        results = {
            port.name: Binding("r", shape=port.shape, maker=np.dtype(port.dtype))
            for port in outputs
            if port.role != "next_state"
        }
        results |= {ACTION + action.tensor: _action(action, unbatched) for action in manifest.actions}
        if unbatched:
            results["log_prob"] = Binding("x")
        self._bindings, self._results = {"noise": Binding("n"), **given, **results}, len(results)
        self._arrange = _arranger(manifest, results)

    def act(self, runner: _core.Runner, states: Mapping[str, Array], capacity: int) -> _core.Act:
        """`states` has `[2, capacity, ...]` for each state input: the state itself, and room for the next."""
        bindings = dict(self._bindings)
        for name, (now, following) in states.items():
            bindings[name] = bindings[NEXT_STATE + name.removeprefix(STATE)] = Binding("s", now=now, next=following)
        inputs, outputs = (tuple([bindings[port.name] for port in ports]) for ports in (self._inputs, self._outputs))
        return _core.Act(
            runner, capacity, self._arguments, self._results, inputs, outputs, self._origin, self._arrange, _TOOLKIT
        )


def _argument(port: Port, position: int) -> Binding:
    kinds = _MASKS if port.role == "mask" else _ACCEPTED[port.dtype]
    return Binding("k" if port.role == "setting" else "a", position, kinds, port.shape)


def _action(action: Action, unbatched: bool) -> Binding:
    if unbatched and action.sizes and not action.shape:  # A numpy scalar, as in Gymnasium. Making one is slow.
        return Binding("x", maker=functools.lru_cache(maxsize=1024)(np.dtype(action.dtype).type))
    dtype = action.dtype if action.dtype in _KINDS else action.tensor_type.dtype
    return Binding("r", shape=action.shape, maker=np.dtype(dtype))


def _arranger(manifest: Manifest, results: Mapping[str, Binding]) -> Callable[..., Results] | None:
    layout, count = layout_of(manifest.actions), len(manifest.actions)
    extras, has_log_prob = list(results)[count + 1 :], manifest.has_log_prob
    conversions = [
        (position, action.dtype)
        for position, (action, binding) in enumerate(zip(manifest.actions, results.values(), strict=False))
        if binding.role == "r" and binding.maker != action.dtype
    ]

    def arrange(*values: Any) -> Results:
        actions = list(values)
        for position, dtype in conversions:
            actions[position] = actions[position].astype(dtype)
        log_prob = values[count] if has_log_prob else unknown_log_prob(values[count])
        return pack(layout, actions), log_prob, dict(zip(extras, values[count + 1 :], strict=True))

    return arrange if layout != 0 or extras or conversions or not has_log_prob else None
