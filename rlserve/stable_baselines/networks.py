"""One step of each kind of Stable-Baselines3 policy, up to its distribution's parameters."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from rlserve_runtime.errors import InputError
from rlserve_runtime.format.manifest import Action, Defaults
from rlserve_runtime.format.spec import ActionSpec


@dataclass(frozen=True)
class PolicyStep:
    """A policy's actor.

    Attributes:
        step: Maps the observation and state to a dict with "first" (scores or means) and, where they apply,
            "stddev", "next_h" and "next_c".
        state_shape: The shape of an LSTM's h, and of its c.
    """

    step: Callable[[Any, tuple[Any, ...]], dict[str, Any]]
    action: ActionSpec
    defaults: Defaults = field(default_factory=Defaults)
    state_shape: tuple[int, ...] | None = None


def step_of(policy: Any, action: Action) -> PolicyStep:
    """Returns the policy's step. It goes by attributes, not classes, so subclasses and sb3-contrib also work."""
    spec = ActionSpec(
        source="first", dtype=action.dtype, shape=action.shape, sizes=action.sizes, low=action.low, high=action.high
    )
    if hasattr(policy, "get_distribution") and hasattr(policy, "action_net"):
        return _actor_critic(policy, spec)
    if hasattr(policy, "q_net"):
        return PolicyStep(lambda obs, _: {"first": policy.q_net(obs)}, spec, Defaults(temperature=0.0))
    if hasattr(policy, "quantile_net"):
        return PolicyStep(
            lambda obs, _: {"first": policy.quantile_net(obs).mean(dim=1)}, spec, Defaults(temperature=0.0)
        )
    if hasattr(getattr(policy, "actor", None), "get_action_dist_params"):
        return _soft_actor(policy.actor, spec)
    if hasattr(policy, "actor") and policy.squash_output:
        low, high = np.array(action.low), np.array(action.high)
        scale, offset = tuple(((high - low) / 2).tolist()), tuple(((high + low) / 2).tolist())
        spec = dataclasses.replace(spec, distribution="deterministic", scale=scale, offset=offset)
        return PolicyStep(lambda obs, _: {"first": policy.actor(obs)}, spec)
    raise InputError(
        f"rlserve does not know the policy {type(policy).__name__}. Wrap its actor in a torch.nn.Module that returns "
        "the distribution's parameters, and adopt that with a spec."
    )


def _soft_actor(actor: Any, spec: ActionSpec) -> PolicyStep:
    def step(obs: Any, _: Any) -> dict[str, Any]:
        mean, log_stddev, more = actor.get_action_dist_params(obs)
        return {
            "first": mean,
            "stddev": actor.action_dist.proba_distribution(mean, log_stddev, **more).distribution.scale,
        }

    return PolicyStep(step, dataclasses.replace(spec, distribution="tanh_gaussian", stddev="stddev"))


def _actor_critic(policy: Any, spec: ActionSpec) -> PolicyStep:
    lstm = getattr(policy, "lstm_actor", None)

    def step(obs: Any, state: tuple[Any, ...]) -> dict[str, Any]:
        # The distribution keeps only normalised logits, so a hook captures the last layer's output.
        raw, outputs = [], {}
        hook = policy.action_net.register_forward_hook(lambda _, __, result: raw.append(result))
        try:
            if lstm is None:
                distribution = policy.get_distribution(obs)
            else:
                going_on = torch.zeros(1, device=policy.device)
                layers_first = tuple(each.reshape(lstm.num_layers, 1, -1) for each in state)
                distribution, (h, c) = policy.get_distribution(obs, layers_first, going_on)
                outputs = {"next_h": h.reshape(1, -1), "next_c": c.reshape(1, -1)}
        finally:
            hook.remove()
        first = raw[-1]
        if not spec.sizes:
            outputs["stddev"] = distribution.distribution.scale
        return {"first": first, **outputs}

    if not spec.sizes:
        spec = dataclasses.replace(
            spec, distribution="tanh_gaussian" if policy.squash_output else "gaussian", stddev="stddev"
        )
    elif hasattr(policy.action_dist, "apply_masking"):
        spec = dataclasses.replace(spec, masked=True)
    elif policy.action_net.out_features != sum(spec.sizes or ()):
        spec = dataclasses.replace(spec, binary=True)
    if lstm is None:
        return PolicyStep(step, spec)
    return PolicyStep(step, spec, state_shape=(lstm.num_layers, lstm.hidden_size)[lstm.num_layers == 1 :])
