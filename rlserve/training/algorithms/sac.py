"""Soft actor-critic (Haarnoja et al., 2018), with two critics and a learnt temperature."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from rlserve.training.algorithms.replay_buffer import ReplayBuffer
from rlserve.training.config import SACConfig
from rlserve.training.nn import layers, normalizer
from rlserve.training.nn.compiled import compiled
from rlserve.training.nn.encoder import encode
from rlserve.training.nn.network import Network, blank_inputs
from rlserve.training.nn.optimizer import LEARNING_RATE, LOSS, Adam, Metrics, scheduled
from rlserve.training.nn.weights import Variables, Weights, constant, create, lookup, reader
from rlserve.training.rollout.collector import Collector, next_inputs
from rlserve_exporters.description.blueprint import Blueprint, Head
from rlserve_exporters.description.spaces import Spaces
from rlserve_exporters.sampling.onnx.sampler import DRAW
from rlserve_exporters.sampling.tensorflow.distributions import TanhGaussian, Tensor
from rlserve_runtime.errors import InputError

_LOG_TEMPERATURE = "log_temperature"
_LOG_STDDEV_RANGE = (-10.0, 2.0)


def network(config: SACConfig, spaces: Spaces) -> Network:
    """Builds the actor, which is all that an export holds. Each action is a Gaussian, squashed into its bounds."""
    heads = tuple(Head(dataclasses.replace(action, distribution="tanh_gaussian")) for action in spaces.actions)
    for head in heads:
        if head.action.sizes:
            raise InputError(f"sac needs Box actions, but {head.action.name!r} is discrete. Train ppo or dqn.")
        if not np.isfinite(head.bounds).all():
            raise InputError(
                f"sac needs finite bounds, which action {head.action.name!r} lacks. "
                "Bound its Box, remove any ClipAction wrapper, or train ppo."
            )
    blueprint = Blueprint(observations=spaces.observations, heads=heads)

    def step(w: Weights, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        policy, widths = _actor(w, config, blueprint, inputs, learning=False), [head.width for head in heads]
        parts = zip(heads, tf.split(policy.mean, widths, 1), tf.split(policy.stddev, widths, 1), strict=True)
        return {name: x for head, *pair in parts for name, x in zip(head.parameters, pair, strict=True)}

    return Network(blueprint, step)


def _actor(
    w: Weights, config: SACConfig, blueprint: Blueprint, inputs: Mapping[str, Tensor], learning: bool = True
) -> TanhGaussian:
    """Returns the distribution of all the actions side by side, in units where their bounds are -1 and 1."""
    x = layers.mlp(w, "actor", encode(w, config, blueprint.observations, inputs, learning=learning), config)
    width = sum(head.width for head in blueprint.heads)
    mean, log_stddev = tf.split(layers.dense(w, "actions", x, 2 * width, gain=0.01), 2, axis=1)
    return TanhGaussian(mean, tf.exp(tf.clip_by_value(log_stddev, *_LOG_STDDEV_RANGE)))


def _sampled(policy: TanhGaussian, normals: Tensor) -> tuple[Tensor, Tensor]:
    """Returns actions and their log-densities, both differentiable in the policy's parameters."""
    draw = policy.mean + policy.stddev * normals
    return policy.squash(draw), policy.log_prob_at(draw, normals)


class SAC:
    def __init__(self, config: SACConfig, network: Network, variables: Variables) -> None:
        self._config, self._blueprint = config, network.blueprint
        self._width = sum(head.width for head in self._blueprint.heads)
        critics = create(self._use_critics, config.seed + 1, beside=variables)
        self._variables = variables | critics
        self._target = {name: tf.Variable(v, trainable=False) for name, v in critics.items() if "critic" in name}
        self._optimizer = Adam(self._variables, config.max_grad_norm, config.jit)
        self.saved: dict[str, Any] = {"optimizer": self._optimizer, "critics": critics, "target": self._target}
        self.replay = ReplayBuffer(config.replay_size, config.envs)
        self._read = reader(variables)
        self._observe = compiled(lambda inputs: normalizer.observe_inputs(variables, inputs))
        self._update = compiled(self._update_on_batches)

    def iterate(self, collector: Collector, rng: np.random.Generator) -> dict[str, float]:
        """A new actor's actions are nearly uniform, so the warm-up needs no policy of its own."""
        config, progress = self._config, collector.step / self._config.steps
        collector.actor.use(self._read())
        rollout = collector.collect(rng, config.rollout_steps)
        self._observe(rollout.inputs)
        self.replay.add(dataclasses.replace(rollout, rewards=self.replay.reward_limit.clipped(rollout.rewards)))
        if not self.replay.is_past(config.warmup_steps):
            return {}

        batches = self.replay.sample(rng, (config.updates, config.batch_size), gamma=config.gamma)
        batches["normals"] = rng.standard_normal((config.updates, 2, config.batch_size, self._width), np.float32)
        learning_rate = scheduled(config.learning_rate, config.learning_rate_schedule, progress)
        return {**self._update(batches | {LEARNING_RATE: np.float32(learning_rate)}), LEARNING_RATE: learning_rate}

    def _update_on_batches(self, batches: dict[str, Tensor]) -> Metrics:
        config, metrics = self._config, self._optimizer.minimize_on(self.losses, batches)
        share = 1 - (1 - config.tau) ** config.updates  # One move that covers what a move for each update would.
        for name, target in self._target.items():
            target.assign_add(share * (self._variables[name] - target), read_value=False)
        return metrics

    def losses(self, weights: Variables, batch: Mapping[str, Tensor]) -> Metrics:
        """Returns the three losses and their sum. Each one's gradient reaches only its own weights."""
        config, blueprint = self._config, self._blueprint
        frozen = {name: tf.stop_gradient(x) for name, x in weights.items()}
        w, fixed, target = lookup(weights), lookup(frozen), lookup(frozen | self._target)
        temperature, following = tf.exp(frozen[_LOG_TEMPERATURE]), next_inputs(batch)

        action, log_prob = _sampled(_actor(fixed, config, blueprint, following), batch["normals"][0])
        later = tf.minimum(*self._values(target, self._features(target, following), action)) - temperature * log_prob
        targets = batch["rewards"] + batch["discounts"] * later
        features = self._features(w, batch)
        taken = tf.tanh(tf.concat([batch[DRAW + head.action.tensor] for head in blueprint.heads], axis=1))
        values = self._values(w, features, taken)
        value_loss = 0.5 * tf.reduce_mean(tf.add_n([tf.square(each - targets) for each in values]))

        action, log_prob = _sampled(_actor(w, config, blueprint, batch), batch["normals"][1])
        value = tf.reduce_mean(tf.minimum(*self._values(fixed, tf.stop_gradient(features), action)))
        entropy = -tf.reduce_mean(log_prob)
        policy_loss = -value - temperature * entropy

        wanted = -self._width if config.target_entropy is None else config.target_entropy
        temperature_loss = weights[_LOG_TEMPERATURE] * tf.stop_gradient(entropy - wanted)
        return {
            LOSS: value_loss + policy_loss + temperature_loss,
            "Losses/Value Loss": value_loss,
            "Losses/Policy Loss": policy_loss,
            "Policy/Entropy": entropy,
            "Policy/Temperature": temperature,
            "Policy/Extrinsic Value Estimate": value,
        }

    def _features(self, w: Weights, inputs: Mapping[str, Tensor]) -> Tensor:
        return encode(w, self._config, self._blueprint.observations, inputs, learning=True, scope="critic_encoder")

    def _values(self, w: Weights, features: Tensor, action: Tensor) -> Sequence[Tensor]:
        """Returns each critic's values `[B]`."""
        x = tf.concat([features, action], axis=1)
        return [
            tf.reshape(layers.dense(w, f"{name}_value", layers.mlp(w, name, x, self._config), 1, gain=0.1), [-1])
            for name in ("first_critic", "second_critic")
        ]

    def _use_critics(self, w: Weights) -> None:
        self._values(w, self._features(w, blank_inputs(self._blueprint)), tf.zeros([1, self._width]))
        w(_LOG_TEMPERATURE, (), constant(math.log(self._config.initial_temperature)))
