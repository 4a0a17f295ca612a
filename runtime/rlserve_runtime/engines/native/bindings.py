"""Says what each port of a plan is tied to in a whole `act`: an argument, the state, the noise or a result."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rlserve_runtime.engines.decision import Decision, Results
from rlserve_runtime.engines.native import _core
from rlserve_runtime.format.manifest import ACTION, MASK, NEXT_STATE, OBSERVATION, STATE, Action, Manifest, TensorType
from rlserve_runtime.format.nesting import layout_of, pack
from rlserve_runtime.support.arrays import Array

_KINDS = ("float32", "float64", "bool", "uint8", "int8", "int32", "int64")  # As in c/run.h.
_FIELDS = ("action", "log_prob", "extras", "policy_id", "seed", "id", "t")
_TOOLKIT = (np.ndarray, np.empty, np.int64, Decision, tuple(getattr(Decision, name) for name in _FIELDS))


def _kinds(*names: str) -> int:
    return sum(1 << _KINDS.index(name) for name in names)


# The dtypes for which converting to float32 and then the plan's guards judge just as inputs.py does.
_ACCEPTED = {"float32": _kinds(*_KINDS), "uint8": _kinds("bool", "uint8"), "int32": _kinds(*_KINDS[2:])}
_MASKS = _kinds("float32", *_KINDS[2:])


class Tie(NamedTuple):
    """The fields are those of a Tie in c/act.c."""

    role: str
    position: int = 0
    kinds: int = 0
    shape: tuple[int, ...] = ()
    maker: Any = None
    now: Array | None = None
    next: Array | None = None


class Ties:
    """For one program, and either lone agents or groups. Its outputs must be the results and then the state."""

    def __init__(
        self, manifest: Manifest, inputs: Sequence[str], outputs: Mapping[str, TensorType], lone: bool
    ) -> None:
        self._policy_id, self._inputs, self._outputs = manifest.id, inputs, list(outputs)
        types = manifest.inputs
        arguments = [name for prefix in (OBSERVATION, MASK) for name in types if name.startswith(prefix)]
        ties = {"noise": Tie("n")}
        for position, name in enumerate([*arguments, *manifest.knobs]):
            kinds = _MASKS if name.startswith(MASK) else _ACCEPTED[types[name].dtype]
            ties[name] = Tie("a" if name in arguments else "k", position, kinds, types[name].shape)
        self._arguments = 1 + max(ties[name].position for name in inputs if name in ties)

        results = {name: Tie("r", shape=kind.shape, maker=np.dtype(kind.dtype)) for name, kind in outputs.items()}
        results = {name: tie for name, tie in results.items() if not name.startswith(NEXT_STATE)}
        results |= {ACTION + action.tensor: _action_tie(action, lone) for action in manifest.actions}
        if lone:
            results["log_prob"] = Tie("x")
        self._ties, self._results = ties | results, len(results)
        self._arrange = _arranger(manifest, results)

    def act(self, runner: _core.Runner, states: Mapping[str, Array], capacity: int) -> _core.Act:
        """`states` has `[2, capacity, ...]` for each state input: the state itself, and room for the next."""
        ties = dict(self._ties)
        for name, (now, following) in states.items():
            ties[name] = ties[NEXT_STATE + name.removeprefix(STATE)] = Tie("s", now=now, next=following)
        inputs, outputs = (tuple([ties[name] for name in names]) for names in (self._inputs, self._outputs))
        return _core.Act(
            runner, capacity, self._arguments, self._results, inputs, outputs, self._policy_id, self._arrange, _TOOLKIT
        )


def _action_tie(action: Action, lone: bool) -> Tie:
    if lone and action.sizes and not action.shape:  # A scalar, as Gymnasium's own are. Making one is slow.
        return Tie("x", maker=functools.lru_cache(maxsize=1024)(np.dtype(action.dtype).type))
    dtype = action.dtype if action.dtype in _KINDS else action.tensor_type.dtype
    return Tie("r", shape=action.shape, maker=np.dtype(dtype))


def _arranger(manifest: Manifest, results: Mapping[str, Tie]) -> Callable[..., Results] | None:
    layout, count = layout_of(manifest.actions), len(manifest.actions)
    extras = list(results)[count + 1 :]
    conversions = [
        (position, action.dtype)
        for position, (action, tie) in enumerate(zip(manifest.actions, results.values(), strict=False))
        if tie.role == "r" and tie.maker != action.dtype
    ]

    def arrange(*values: Any) -> Results:
        actions = list(values)
        for position, dtype in conversions:
            actions[position] = actions[position].astype(dtype)
        return pack(layout, actions), values[count], dict(zip(extras, values[count + 1 :], strict=True))

    return arrange if layout != 0 or extras or conversions else None
