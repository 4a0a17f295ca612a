"""One policy as the server runs it: from the fields of a request to rows, and from rows to decisions."""

import binascii
import functools
import itertools
import math
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import orjson

from rlserve.serving.errors import Refusal
from rlserve.serving.mismatch import shown, suggestion
from rlserve.serving.settings import Settings
from rlserve_runtime.acting.batch import (
    BatchInputs,
    BatchOutputs,
    BatchRunner,
    leaves,
    setting_column,
    stacked_masks,
    stacked_observations,
)
from rlserve_runtime.acting.log import DecisionLog
from rlserve_runtime.acting.recent import RecentDecisions, ReusedIdError
from rlserve_runtime.engines.inputs import masks_by_action
from rlserve_runtime.engines.options import override
from rlserve_runtime.engines.verified import VerifiedPolicy
from rlserve_runtime.errors import Error, InputError
from rlserve_runtime.format import snapshot
from rlserve_runtime.format.labels import has_choice_labels
from rlserve_runtime.format.noise import LIMIT, AgentId, checked_counter, checked_id
from rlserve_runtime.format.snapshot import Header, RequestedOptions, Snapshot
from rlserve_runtime.support.arrays import Array, all_finite

LONGEST_ID = 256

_MOST_HEADERS = 1024
_OWN_FIELDS = frozenset({"id", "seed", "t"})
_OPTIONS = frozenset({"temperature", "epsilon", "mask", "extras"})


class DecisionRequest(NamedTuple):
    """One requested decision. Everything is validated, except the numbers in `obs`, `masks` and `state`.

    Attributes:
        header: The header of the reply's snapshot, which holds the seed.
        state: The manifest's state entries, concatenated as float32 bytes.
        obs, masks: One value per observation, and one per discrete action (or None without masks).
    """

    header: Header
    id: AgentId
    t: int
    sampling: Mapping[str, Any]
    reset: bool
    state: bytes
    obs: Sequence[Any]
    masks: Sequence[Any] | None
    extras: Sequence[str]


class Responses(NamedTuple):
    rows: BatchInputs
    outcome: BatchOutputs
    snapshots: list[str]


class ServedPolicy:
    """A policy that the server runs. Raises `InputError` if it cannot take the server's temperature or epsilon."""

    def __init__(self, verified: VerifiedPolicy, settings: Settings) -> None:
        self.manifest, self.types, self.document = verified.manifest, verified.types, verified.file.document
        self.discrete = self.manifest.discrete_actions
        self.has_labels = any(map(has_choice_labels, self.discrete))
        self.layout, self._settings = verified.signature.observation_layout, settings
        self._sampling = override(self.manifest.sampling, settings.temperature, settings.epsilon, None)
        self._needs_mask = any(action.masked for action in self.discrete)
        self._shapes = tuple(self.manifest.state_shapes.items())
        self._header_for = functools.lru_cache(_MOST_HEADERS)(self._new_header)
        self._header = self._header_for(settings.seed)
        self._blank = bytes(self._header.state_size)
        self._new_ids = map(f"{secrets.token_hex(8)}-{{}}".format, itertools.count())
        self._recent = RecentDecisions()
        self._plain, self._full = BatchRunner(verified), BatchRunner(verified, self.manifest.extras)

    def ask(self, fields: Mapping[str, Any], has_state: bool = False) -> DecisionRequest:
        """Parses the fields of `POST /act`. A null field or an empty id counts as absent.

        Args:
            has_state: Whether the request provides the state separately from these fields.
        """
        if fields.get("id") == "":  # It is what many clients send for a string that was never set.
            fields = {**fields, "id": None}
        obs = fields.get("obs")
        if obs is None:
            raise Refusal("obs", "It is missing. Send the observation, as /openapi.json describes it.")
        obs = (obs,) if self.layout == 0 else _in("obs", leaves, self.layout, obs, "obs")
        header, id, t, sampling, state = self._header, fields.get("id"), 0, self._sampling, self._blank
        reset, masks, extras = False, None, ()
        if id is not None and not (type(id) is str and id.isascii() and len(id) <= LONGEST_ID):
            id = _in("id", _checked_id, id)
        if len(fields) > 1 + (id is not None):
            if (flag := fields.get("reset")) is not None and type(flag) is not bool:
                raise Refusal("reset", f"It is {shown(flag)}, but must be true or false.")
            reset = flag is True
            if (text := fields.get("snapshot")) is not None:
                header, id, t, state, reset = self._resumed(text, fields, reset)
                if header is not self._header:
                    requested = header.wishes
                    sampling = _in("snapshot", override, sampling, requested.temperature, requested.epsilon, None)
            else:
                if (seed := fields.get("seed")) is not None:
                    header = self._header_for(_in("seed", checked_counter, "It", seed))
                if fields.get("t") is not None:
                    t = _in("t", checked_counter, "It", fields["t"])
                if t and self._blank and not (reset or has_state):
                    raise Refusal(
                        "snapshot",
                        f"It is missing, so at t={t} this recurrent policy would have no memory. "
                        "Send the last reply's, or set reset to true if an episode starts here.",
                    )
            if t == LIMIT - 1:
                raise Refusal("t", "It leaves no number for the next decision. Start a new agent.")
        if self._needs_mask or not _OPTIONS.isdisjoint(fields):
            if (temperature := fields.get("temperature")) is not None:
                sampling = _in("temperature", override, sampling, temperature, None, None)
            if (epsilon := fields.get("epsilon")) is not None:
                sampling = _in("epsilon", override, sampling, None, epsilon, None)
            if (mask := fields.get("mask")) is not None:
                masks = _in("mask", masks_by_action, self.discrete, mask)
            elif self._needs_mask:
                raise Refusal("mask", "It is missing, and this policy needs one. Send true for each allowed choice.")
            if fields.get("extras") is not None:
                extras = self._checked_extras(fields["extras"])
        return DecisionRequest(
            header, next(self._new_ids) if id is None else id, t, sampling, reset, state, obs, masks, extras
        )

    def decide(self, asks: Sequence[DecisionRequest], log: DecisionLog | None) -> Responses:
        """Makes a decision for every request. If any fails, it raises and logs nothing."""
        headers, ids, t, sampling, resets, states, obs, masks, extras = zip(*asks, strict=True)
        rows = BatchInputs(
            seeds=[header.seed for header in headers],
            ids=ids,
            t=t,
            sampling={name: setting_column([each[name] for each in sampling]) for name in self._sampling},
            state=self._unpacked(states),
            obs=[
                _in("obs", stacked_observations, entry, values)
                for entry, values in zip(self.manifest.observations, zip(*obs, strict=True), strict=True)
            ],
            masks=self._stacked(masks) if any(masks) else {},
        )
        outcome = _in("obs", (self._full if any(extras) else self._plain).decide, rows)
        try:
            if log:
                log.write(self.manifest, rows, resets, outcome, orjson.dumps)  # It looks for reused ids itself.
            else:
                self._recent.add(self._recent.checked(self.manifest, rows))
        except ReusedIdError as error:
            raise Refusal("id", str(error), 409) from None
        if self._blank:
            packed = np.concatenate([each.reshape(len(ids), -1) for each in outcome.next_state], axis=1, dtype="<f4")
            states = tuple(map(np.ndarray.tobytes, packed))
        return Responses(rows, outcome, list(map(_next_snapshot, headers, ids, t, states)))

    def _new_header(self, seed: int, *options: Any) -> Header:
        requested, shapes = RequestedOptions(*options), self.manifest.state_shapes
        return Header(kind="agent", policy_id=self.manifest.id, seed=seed, wishes=requested, state=shapes)

    def _resumed(self, text: Any, fields: Mapping[str, Any], reset: bool) -> tuple[Header, AgentId, int, bytes, bool]:
        try:
            data = binascii.a2b_base64(text, strict_mode=True)
        except (TypeError, ValueError):
            raise Refusal("snapshot", "It is not base64 text. Send it exactly as the last reply gave it.") from None
        if _OWN_FIELDS.isdisjoint(fields) and (usual := self._header.agent_codec.decode(data)):
            id, t, state = usual
            return self._header, id, t, self._blank if reset else state, reset
        header, (id,), record, state, _ = _decoded(data)
        seed, t, temperature, epsilon = snapshot.PACKED_RECORD.unpack(record)
        for name, own in () if _OWN_FIELDS.isdisjoint(fields) else (("id", id), ("seed", seed), ("t", t)):
            if fields.get(name) not in (None, own):
                raise Refusal(name, f"It is {shown(fields[name])}, but the snapshot's is {shown(own)}. Leave it out.")
        fits = tuple(header.state.items()) == self._shapes
        if not (fits and header.policy_id == self.manifest.id):
            if reset or not np.frombuffer(state, "<f4").any():
                state = self._blank
            elif self._settings.state == "reset":
                reset = True
            elif self._settings.state == "refuse" or not fits:
                raise Refusal(
                    "snapshot",
                    f"Policy {shown(header.policy_id)} made it in mid-episode, and {shown(self.manifest.id)} is being "
                    f"served{'' if fits else ', whose state has another shape'}. "
                    "Send it again with reset set to true, or serve with --state reset.",
                    409,
                )
        if math.isnan(temperature) and math.isnan(epsilon) and not header.wishes.extras:
            header = self._header_for(seed)
        else:
            sampling = (None if math.isnan(each) else each for each in (temperature, epsilon))
            header = self._header_for(seed, *sampling, header.wishes.extras)
        return header, id, t, self._blank if reset else state, reset

    def _checked_extras(self, names: Any) -> Any:
        if type(names) is not list:
            raise Refusal("extras", f"It is {shown(names)}, but must be an array of names.")
        for name in names:
            if name not in self.manifest.extras:
                raise Refusal("extras", f"There is none named {shown(name)}. {suggestion(name, self.manifest.extras)}")
        return names

    def _unpacked(self, states: Sequence[bytes]) -> list[Array]:
        if not self._blank:
            return []
        packed = np.frombuffer(b"".join(states), "<f4").reshape(len(states), -1)
        if not all_finite(packed):
            raise Refusal("snapshot", "Its state is not finite. Start a new agent.")
        ends = list(itertools.accumulate(math.prod(shape) for _, shape in self._shapes))
        return [
            packed[:, start:end].reshape(-1, *shape)
            for start, end, (_, shape) in zip([0, *ends], ends, self._shapes, strict=False)
        ]

    def _stacked(self, masks: Sequence[Sequence[Any] | None]) -> dict[str, Array]:
        absent = [None] * len(self.discrete)
        columns = zip(self.discrete, zip(*(each or absent for each in masks), strict=True), strict=True)
        return {
            action.name: _in("mask", stacked_masks, action, values)
            for action, values in columns
            if any(value is not None for value in values)
        }


def _decoded(data: bytes) -> Snapshot:
    try:
        saved = snapshot.decode(data)
    except InputError:
        raise Refusal("snapshot", "It is damaged. Send it exactly as the last reply gave it.") from None
    except Error as error:
        raise Refusal("snapshot", str(error)) from None
    if len(saved.ids) != 1:
        raise Refusal("snapshot", f"It holds {len(saved.ids)} agents, but must hold one. Use group.snapshot([id]).")
    return saved


def _next_snapshot(header: Header, id: AgentId, t: int, state: bytes) -> str:
    return binascii.b2a_base64(header.agent_codec.encode(id, t + 1, state), newline=False).decode()


def _checked_id(id: object) -> AgentId:
    if isinstance(id, str) and len(id) > LONGEST_ID:
        raise InputError(f"It has {len(id):,} characters, but may have {LONGEST_ID}.")
    return checked_id(id)


def _in(field: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls one of the runtime's checks, and turns its error into a `Refusal` for this field."""
    try:
        return function(*arguments)
    except InputError as error:
        raise Refusal(field, str(error)) from None
