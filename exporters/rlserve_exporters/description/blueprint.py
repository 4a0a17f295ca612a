"""Everything about a policy but its network: the input of every exporter.

A network is one batched step. It takes `obs__X` and `state__X`, and gives `next_state__X`, its own extras
and each head's parameters, such as `scores__X` or `mean__X` and `stddev__X`.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from rlserve_runtime.format.checksum import BLANK
from rlserve_runtime.format.manifest import (
    MASK,
    OBSERVATION,
    PARAMS,
    PROBS,
    STATE,
    Action,
    Defaults,
    Manifest,
    NetworkRecord,
    Observation,
    State,
    TensorType,
)
from rlserve_runtime.format.processing import weights_hash
from rlserve_runtime.format.versions import UNKNOWN_TRAINER_VERSION
from rlserve_runtime.support.arrays import Array

NOISE_MARGIN = 2.0**-24
"""The smallest noise value, and the gap between the largest and 1."""

GAMMA_TRIES = 4
"""A Beta draw needs two gamma draws, by rejection sampling. With four tries, about 6 in a million fail them all."""

BETA_MARGIN = 1e-6
"""A Beta draw stays this far inside (0, 1), where its density is finite."""

BETA_COLDEST = 1e-6
"""A smaller positive temperature acts as this one, which keeps alpha and beta within float32."""

STARTED = State(name="episode_started", tensor="episode_started", shape=(1,))
"""0 at an episode's first decision and 1 after it, for state that must not begin as zeros."""

PARAMETERS = {
    None: ("scores",),
    "deterministic": ("mean",),
    "implicit": ("mean",),
    "gaussian": ("mean", "stddev"),
    "tanh_gaussian": ("mean", "stddev"),
    "beta": ("alpha", "beta"),
}
_NOISE_COLUMNS = {
    None: 1,
    "deterministic": 0,
    "implicit": 0,
    "gaussian": 2,
    "tanh_gaussian": 2,
    "beta": 2 * 3 * GAMMA_TRIES,
}
_SUPPORTS = {"tanh_gaussian": (-1.0, 1.0), "beta": (0.0, 1.0)}


@dataclass(frozen=True)
class Head:
    """How the network's parameters become one action.

    A continuous draw is clipped to ±`clip`, multiplied by `scale`, moved by `offset` and clipped to the
    action's bounds, in that order.

    Attributes:
        feedback: The `tensor` keys of the state entries that keep this action, before its scaling.
        greedy: Whether a discrete action's scores define no distribution, so the best allowed choice is taken.
        draws: How many normal draws the network itself takes. The first implicit action owns them all.
    """

    action: Action
    clip: float | None = None
    scale: tuple[float, ...] | None = None
    offset: tuple[float, ...] | None = None
    feedback: tuple[str, ...] = ()
    # The policy id hashes this repr. `greedy` is left out, since the manifest already has it.
    greedy: bool = field(default=False, repr=False)
    draws: int = field(default=0, repr=False)

    @property
    def parameters(self) -> tuple[str, ...]:
        """The network outputs that it reads, each `[B, width]`. A stddev may be `[width]` instead."""
        return tuple(f"{name}__{self.action.tensor}" for name in PARAMETERS[self.action.distribution])

    @property
    def width(self) -> int:
        return self.action.choices or self.action.size

    @property
    def noise_columns(self) -> int:
        return 0 if self.greedy else self.action.size * _NOISE_COLUMNS[self.action.distribution] + 2 * self.draws

    @property
    def bounds(self) -> tuple[Array, Array]:
        """The bounds that the sampler applies. Those of a relative action apply only after the addition."""
        endless = np.full(self.action.size, np.inf, np.float32)
        return (-endless, endless) if self.action.relative_to else self.final_bounds

    @property
    def final_bounds(self) -> tuple[Array, Array]:
        """Flat float32 bounds, rounded inwards so that an action is also within float64 ones."""

        def inward(bounds: tuple[float | None, ...] | None, outside: float) -> Array:
            exact = np.array([outside if b is None else b for b in bounds or (None,) * self.action.size])
            with np.errstate(over="ignore"):
                near = exact.astype(np.float32)
            beyond = near > exact if outside > 0 else near < exact
            return np.where(beyond, np.nextafter(near, np.float32(-outside)), near)

        return inward(self.action.low, -np.inf), inward(self.action.high, np.inf)

    @property
    def affine(self) -> tuple[Array, Array]:
        """Flat float32 scale and offset. With neither given, a bounded distribution spans the bounds."""
        scale = np.broadcast_to(self.scale or 1.0, self.action.size)
        offset = np.broadcast_to(self.offset or 0.0, self.action.size)
        support = _SUPPORTS.get(self.action.distribution or "")
        if support and self.scale is None and self.offset is None:
            low, high = (bound.astype(np.float64) for bound in self.bounds)
            spans = np.isfinite(high - low) & (high > low)
            scale = np.where(spans, (high - low) / (support[1] - support[0]), 1.0)
            offset = np.where(spans, low, support[0]) - scale * support[0]
        return scale.astype(np.float32), offset.astype(np.float32)

    @property
    def recorded(self) -> Action:
        """The action for the manifest.

        A bounded distribution with no declared scale or offset gets the implied ones.
        """
        action = replace(self.action, greedy=self.greedy or None)
        if action.distribution not in _SUPPORTS or action.scale or action.offset:
            return action
        scale, offset = (tuple(float(str(each)) for each in _distinct(values)) for values in self.affine)
        return replace(action, scale=scale, offset=offset)

    def with_true_bounds(self) -> "Head":
        """Narrows the action's bounds to the range that it can reach, so that `check` notices a change of scale."""
        if self.action.relative_to:
            return self
        scale, offset = self.affine
        support = np.array(_SUPPORTS.get(self.action.distribution or "", (-np.inf, np.inf)))
        ends = np.sort(support.clip(-(self.clip or np.inf), self.clip)[:, None] * scale + offset, axis=0)
        given = self.bounds
        reach = ends.clip(*given)
        bounds = {}
        for key, limit, end in zip(("low", "high"), given, reach, strict=True):
            stated = getattr(self.action, key) or (None,) * self.action.size
            with np.errstate(invalid="ignore"):  # Not np.isclose, which takes no array as `atol` in numpy 1.
                is_near = np.isfinite(limit) & (np.abs(end - limit) <= 1e-6 * (np.abs(scale) + np.abs(limit)))
            tighter = ~is_near & (end != limit)
            if tighter.any():
                bounds[key] = tuple(np.where(tighter, end, np.array(stated, object)).tolist())
        if not bounds:
            return self
        # The scale is written out, since a bounded distribution would otherwise stretch to the new bounds.
        action = replace(self.action, **bounds)  # type: ignore[arg-type]
        return replace(self, action=action, scale=tuple(scale.tolist()), offset=tuple(offset.tolist()))

    @property
    def extras(self) -> dict[str, TensorType]:
        pair = (2,) if len(self.parameters) == 2 else ()
        types = {PARAMS + self.action.tensor: TensorType("float32", (*pair, self.width))}
        if self.action.sizes:
            types[PROBS + self.action.tensor] = TensorType("float32", (self.width,))
        return types


def _distinct(values: Array) -> Array:
    return values[:1] if (values == values[0]).all() else values


@dataclass(frozen=True, kw_only=True)
class Blueprint:
    """A policy's entries, heads and state, from which its manifest follows.

    Attributes:
        extras: The network's additional outputs, such as `value`.
        temperature, epsilon: The defaults. Each is recorded only if the policy can use it.
        reads_masks: Whether the network also takes the `mask__X` inputs.
        typical: The mean and stddev of float observations by name, if known, used to generate test inputs.
        quantisation_step: How far apart the values of a quantised network's outputs are.
    """

    observations: tuple[Observation, ...]
    heads: tuple[Head, ...]
    state: tuple[State, ...] = ()
    extras: Mapping[str, TensorType] = field(default_factory=dict)
    temperature: float = 1.0
    epsilon: float = 0.0
    reads_masks: bool = False
    control_period: float | None = None
    terms: tuple[str, ...] | None = None
    wrappers: tuple[str, ...] | None = None
    network: NetworkRecord = field(default_factory=NetworkRecord)
    metadata: Mapping[str, Any] = field(default_factory=dict)
    source: Mapping[str, Any] = field(default_factory=dict)
    trainer_version: str = UNKNOWN_TRAINER_VERSION
    typical: Mapping[str, tuple[Array, Array]] = field(default_factory=dict)
    quantisation_step: float = field(default=0.0, repr=False)

    @property
    def all_extras(self) -> dict[str, TensorType]:
        return {name: kind for head in self.heads for name, kind in head.extras.items()} | dict(self.extras)

    @property
    def network_inputs(self) -> dict[str, TensorType]:
        prefixes = (OBSERVATION, STATE, MASK) if self.reads_masks else (OBSERVATION, STATE)
        return {name: kind for name, kind in self.manifest().inputs.items() if name.startswith(prefixes)}

    def manifest(self, policy_id: str = "") -> Manifest:
        """The manifest, still without its checksum and reference trajectory."""
        noise = sum(head.noise_columns for head in self.heads)
        discrete = any(head.action.sizes and not head.greedy for head in self.heads)
        return Manifest(
            trainer_version=self.trainer_version,
            id=policy_id,
            sha256=BLANK,
            source=dict(self.source),
            observations=self.observations,
            actions=tuple(head.recorded for head in self.heads),
            state=self.state,
            noise=noise,
            defaults=Defaults(
                temperature=self.temperature if noise else None, epsilon=self.epsilon if discrete else None
            ),
            extras=tuple(self.all_extras),
            control_period=self.control_period,
            terms=self.terms,
            wrappers=self.wrappers,
            network=self.network,
            metadata=dict(self.metadata),
        )

    def with_weights(self, weights: Iterable[Array]) -> "Blueprint":
        return replace(self, network=replace(self.network, weights=weights_hash(weights)))
