"""Deep Q-learning (Mnih et al., 2015), with double, dueling, n-step and distributional variants."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from rlserve.training.algorithms.parameter_noise import ParameterNoise
from rlserve.training.algorithms.replay_buffer import ReplayBuffer
from rlserve.training.config import DQNConfig
from rlserve.training.nn import layers, normalizer
from rlserve.training.nn.compiled import compiled
from rlserve.training.nn.encoder import encode
from rlserve.training.nn.heads import single_discrete_head
from rlserve.training.nn.network import Network
from rlserve.training.nn.optimizer import LEARNING_RATE, LOSS, Adam, Metrics, scheduled
from rlserve.training.nn.weights import Variables, Weights, lookup, reader
from rlserve.training.rollout.collector import Collector, next_inputs
from rlserve_exporters.description.blueprint import Blueprint
from rlserve_exporters.description.spaces import Spaces
from rlserve_exporters.sampling.onnx.sampler import DRAW
from rlserve_exporters.sampling.tensorflow.distributions import Tensor, first_maximum
from rlserve_runtime.format.manifest import MASK, TensorType
from rlserve_runtime.support.arrays import Array

_LONGEST_HORIZON = 100


def network(config: DQNConfig, spaces: Spaces) -> Network:
    """Builds the Q-network. An export acts greedily by default, or at the soft-Q temperature."""
    head = single_discrete_head("dqn", spaces.actions)
    extras = {
        "return_probs": TensorType("float32", (head.width, config.atoms)),
        "return_atoms": TensorType("float32", (config.atoms,)),
    }
    blueprint = Blueprint(
        observations=spaces.observations,
        heads=(head,),
        extras=extras if config.distributional else {},
        temperature=config.temperature if config.exploration == "soft_q" else 0.0,
    )

    def step(w: Weights, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        outputs = _outputs(w, config, blueprint, inputs, learning=False)
        q = _q_values(config, outputs)
        if not config.distributional:
            return {head.parameters[0]: q}
        atoms = q @ np.zeros((head.width, config.atoms), np.float32) + _atoms(config)  # With a batch axis.
        return {head.parameters[0]: q, "return_probs": tf.nn.softmax(outputs), "return_atoms": atoms}

    return Network(blueprint, step)


def _outputs(
    w: Weights, config: DQNConfig, blueprint: Blueprint, inputs: Mapping[str, Tensor], learning: bool
) -> Tensor:
    """Returns `[B, actions, atoms]`: the logits of each action's return distribution or, with one atom, its value."""
    actions, atoms = blueprint.heads[0].width, config.atoms if config.distributional else 1
    x = layers.mlp(w, "q", encode(w, config, blueprint.observations, inputs, learning=learning), config)
    outputs = tf.reshape(layers.dense(w, "advantage", x, actions * atoms, gain=0.1), [-1, actions, atoms])
    if config.dueling:
        value = tf.reshape(layers.dense(w, "value", x, atoms, gain=0.1), [-1, 1, atoms])
        outputs += value - tf.reduce_mean(outputs, axis=1, keepdims=True)
    return outputs


def _q_values(config: DQNConfig, outputs: Tensor) -> Tensor:
    if config.distributional:
        return tf.reduce_sum(tf.nn.softmax(outputs) * _atoms(config), axis=2)
    return tf.reshape(outputs, [-1, outputs.shape[1]])


def _atoms(config: DQNConfig) -> Array:
    return np.linspace(config.return_min, config.return_max, config.atoms, dtype=np.float32)


def project(probs: Tensor, returns: Tensor, atoms: Array) -> Tensor:
    """Moves probabilities `[B, N]` from their `returns` onto the two nearest atoms (Bellemare et al., 2017)."""
    distance = tf.abs(tf.clip_by_value(returns, atoms[0], atoms[-1])[:, :, None] - atoms) / (atoms[1] - atoms[0])
    return tf.reduce_sum(probs[:, :, None] * tf.maximum(1 - distance, 0.0), axis=1)


class DQN:
    def __init__(self, config: DQNConfig, network: Network, variables: Variables) -> None:
        self._config, self._blueprint, self._variables = config, network.blueprint, variables
        self._action = network.blueprint.heads[0].action
        self._optimizer = Adam(variables, config.max_grad_norm, config.jit)
        self._target = {name: tf.Variable(v, trainable=False) for name, v in variables.items() if v.trainable}
        self._noise = ParameterNoise(variables, self._action)
        self.saved: dict[str, Any] = {
            "optimizer": self._optimizer,
            "target": self._target,
            "noise_scale": self._noise.scale,
        }
        self.replay = ReplayBuffer(config.replay_size, config.envs)
        self._read = reader(variables)
        self._observe = compiled(lambda inputs: normalizer.observe_inputs(variables, inputs))
        self._sync = compiled(lambda _: self._copy_to_target())
        self._update = compiled(lambda batches: self._optimizer.minimize_on(self._losses, batches))

    def iterate(self, collector: Collector, rng: np.random.Generator) -> dict[str, float]:
        config, before = self._config, collector.step
        explored = min(1.0, before / (config.exploration_fraction * config.steps))
        epsilon = config.epsilon_start + explored * (config.epsilon_end - config.epsilon_start)
        weights, metrics = self._read(), {}
        collector.actor.use(weights)
        if before < config.warmup_steps:
            rollout = collector.collect(rng, config.rollout_steps, temperature=0.0, epsilon=1.0)
        elif config.exploration == "soft_q":
            rollout = collector.collect(rng, config.rollout_steps, temperature=config.temperature)
        elif config.exploration == "parameter_noise":
            collector.actor.use(self._noise.perturbed(weights, rng))
            rollout = collector.collect(rng, config.rollout_steps, temperature=0.0)
            metrics["Policy/Parameter Noise"] = self._noise.adapt(collector.actor, weights, rollout, epsilon)
        else:
            rollout = collector.collect(rng, config.rollout_steps, temperature=0.0, epsilon=epsilon)
            metrics["Policy/Epsilon"] = epsilon
        self._observe(rollout.inputs)
        self.replay.add(rollout)
        if not self.replay.is_past(config.warmup_steps):
            return metrics

        batches = self.replay.sample(rng, (config.updates, config.batch_size), config.n_steps, config.gamma)
        if not (config.distributional or self._optimizer.updates.numpy()):
            self._start_at_mean_value(batches)
        learning_rate = scheduled(config.learning_rate, config.learning_rate_schedule, before / config.steps)
        metrics |= self._update(batches | {LEARNING_RATE: np.float32(learning_rate)})
        if collector.step // config.target_sync > before // config.target_sync:
            self._sync({})
        return metrics | {LEARNING_RATE: learning_rate}

    def _start_at_mean_value(self, batches: Mapping[str, Array]) -> None:
        """Sets the output's bias to the one value that fits the warm-up best.

        Otherwise the hidden layers spend themselves on reaching a large offset, such as -100, and learn states late.
        """
        horizon = 1 / max(1 - batches["discounts"].mean(), 1 / _LONGEST_HORIZON)
        rewards = np.clip(batches["rewards"], *np.quantile(batches["rewards"], [0.01, 0.99]))
        bias = self._variables["value_bias" if self._config.dueling else "advantage_bias"]
        bias.assign(tf.fill(bias.shape, np.float32(rewards.mean() * horizon)))
        self._sync({})

    def _losses(self, weights: Variables, batch: Mapping[str, Tensor]) -> Metrics:
        config = self._config
        outputs = _outputs(lookup(weights), config, self._blueprint, batch, learning=True)
        taken = self._pick(outputs, batch[DRAW + self._action.tensor][:, 0])
        target = self._targets({name: tf.stop_gradient(x) for name, x in weights.items()}, batch)
        if config.distributional:
            losses = -tf.reduce_sum(target * tf.nn.log_softmax(taken), axis=1)
        else:  # Huber's loss.
            error = tf.abs(taken - target)
            losses = tf.where(error < 1, 0.5 * error * error, error - 0.5)
        loss, value = tf.reduce_mean(losses), tf.reduce_mean(_q_values(config, taken[:, None]))
        return {LOSS: loss, "Losses/Value Loss": loss, "Policy/Extrinsic Value Estimate": value}

    def _targets(self, weights: Variables, batch: Mapping[str, Tensor]) -> Tensor:
        """Returns targets `[B, atoms]`: the rewards, plus the discounted value of the best allowed next action."""
        config = self._config
        following = next_inputs(batch)
        judged = _outputs(lookup(weights | self._target), config, self._blueprint, following, learning=True)
        chooser = judged
        if config.double:  # One network selects the action and the other evaluates it, which reduces overestimation.
            chooser = _outputs(lookup(weights), config, self._blueprint, following, learning=True)
        q = _q_values(config, chooser)
        if self._action.masked:
            q = tf.where(following[MASK + self._action.tensor] > 0, q, -np.inf)
        best = self._pick(judged, first_maximum(q))
        rewards, discounts = batch["rewards"][:, None], batch["discounts"][:, None]
        if config.distributional:
            return project(tf.nn.softmax(best), rewards + discounts * _atoms(config), _atoms(config))
        return rewards + discounts * best

    def _copy_to_target(self) -> None:
        for name, variable in self._target.items():
            variable.assign(self._variables[name])

    def _pick(self, outputs: Tensor, actions: Tensor) -> Tensor:
        return tf.reduce_sum(outputs * tf.one_hot(actions, self._action.choices)[:, :, None], axis=1)
