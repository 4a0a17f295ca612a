"""Contextual bandits: one decision an episode, among the arms of one Discrete action.

Each agent is trained with the same sampling rule as its export, so a logged `log_prob` is a true propensity.
"""

import dataclasses
import functools
from collections.abc import Mapping
from statistics import NormalDist
from typing import Any

import numpy as np
import tensorflow as tf

from rlserve.training.algorithms.replay_buffer import ReplayBuffer
from rlserve.training.config import DEFAULT_EPSILON, BanditConfig
from rlserve.training.nn import layers, normalizer
from rlserve.training.nn.compiled import compiled
from rlserve.training.nn.encoder import encode, is_image
from rlserve.training.nn.heads import single_discrete_head
from rlserve.training.nn.network import Network
from rlserve.training.nn.optimizer import LEARNING_RATE, LOSS, Adam, Metrics, scheduled
from rlserve.training.nn.weights import STATISTIC, Variables, Weights, constant, lookup, reader
from rlserve.training.rollout.collector import Collector, Rollout, as_rows
from rlserve_exporters.description.blueprint import Blueprint
from rlserve_exporters.description.spaces import Spaces
from rlserve_exporters.sampling.onnx.sampler import DRAW
from rlserve_exporters.sampling.tensorflow.distributions import Tensor
from rlserve_runtime.errors import InputError
from rlserve_runtime.format.manifest import MASK, OBSERVATION
from rlserve_runtime.support.arrays import Array

_THETA, _ROOT = f"{STATISTIC}theta", f"{STATISTIC}covariance_root"
# Quadrature for a standard normal in 64 cells. The cells are quantiles of a wider normal, so that they reach beyond 4
# standard deviations.
_POINTS = np.array([NormalDist(0, 1.8).inv_cdf((i + 0.5) / 64) for i in range(64)], np.float32)
_MASSES = np.diff([0, *(NormalDist().cdf(NormalDist(0, 1.8).inv_cdf(i / 64)) for i in range(1, 64)), 1]).astype("f")
_SMALLEST_CHANCE = 1e-6


def network(config: BanditConfig, spaces: Spaces) -> Network:
    head = single_discrete_head("bandit", spaces.actions)
    if config.is_linear and (config.sequences or any(map(is_image, spaces.observations))):
        raise InputError(
            f"agent={config.agent!r} is linear, and cannot learn to encode images or sequences. "
            "Use agent='epsilon_greedy' or 'boltzmann'."
        )
    usual_epsilon = DEFAULT_EPSILON if config.agent == "epsilon_greedy" else 0.0
    blueprint = Blueprint(
        observations=spaces.observations,
        heads=(head,),
        temperature={"thompson": 1.0, "boltzmann": config.temperature}.get(config.agent, 0.0),
        epsilon=usual_epsilon if config.epsilon is None else config.epsilon,
        reads_masks=config.agent == "thompson",
    )

    def step(w: Weights, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if not config.is_linear:
            mean, stddev = normalizer.moments(w, "reward", ())
            return {head.parameters[0]: mean + stddev * _scaled_rewards(w, config, blueprint, inputs, learning=False)}
        x = _features(w, config, blueprint, inputs)
        size, arms = x.shape[1], head.width
        theta = w(_THETA, (size, arms), constant(0))
        root = w(_ROOT, (size, arms * size), constant(np.tile(np.eye(size), arms) / config.ridge**0.5))
        spread = tf.reshape(x @ root, [-1, arms, size])
        stddev = config.alpha * tf.sqrt(tf.reduce_sum(spread * spread, axis=2))
        if config.agent == "linucb":
            return {head.parameters[0]: x @ theta + stddev}
        # The part that all arms share cannot change which is best, and would only waste float32 precision.
        mean = x @ (theta - tf.reduce_mean(theta, axis=1, keepdims=True))
        chances = chance_of_being_best(mean, stddev, inputs[MASK + head.action.tensor])
        return {head.parameters[0]: tf.math.log(chances + _SMALLEST_CHANCE)}

    return Network(blueprint, step)


def chance_of_being_best(mean: Tensor, stddev: Tensor, mask: Tensor) -> Tensor:
    """Returns each arm's probability of the highest draw among allowed arms, for independent Gaussians `[B, arms]`.

    Choosing an arm with these probabilities is Thompson sampling with a known propensity. Each is an integral over
    the arm's own draw.
    """
    arms = mean.shape[1]
    draws = tf.reshape(mean, [-1, arms, 1, 1]) + tf.reshape(stddev, [-1, arms, 1, 1]) * _POINTS[:, None]
    lead = (draws - tf.reshape(mean, [-1, 1, 1, arms])) / tf.reshape(stddev, [-1, 1, 1, arms])
    lead = tf.clip_by_value(lead, -6.0, 6.0)
    # The log of the normal CDF, by a logistic fit that is within 2e-4 and, unlike erf, smooth in the tails.
    log_wins = -tf.nn.softplus(lead * (-1.5976 - 0.070566 * lead * lead))
    rivals = tf.reshape(mask, [-1, 1, 1, arms]) * (1 - np.eye(arms, dtype=np.float32))[:, None, :]
    return tf.reduce_sum(tf.exp(tf.reduce_sum(log_wins * rivals, axis=3)) * _MASSES, axis=2)


def _features(w: Weights, config: BanditConfig, blueprint: Blueprint, inputs: Mapping[str, Tensor]) -> Tensor:
    """Returns the context plus a constant 1. It is not normalised, since the regression's sums need fixed units."""
    x = encode(w, dataclasses.replace(config, normalize=False), blueprint.observations, inputs)
    return tf.concat([x, x @ np.zeros((x.shape[1], 1), np.float32) + 1], axis=1)


def _scaled_rewards(
    w: Weights, config: BanditConfig, blueprint: Blueprint, inputs: Mapping[str, Tensor], learning: bool
) -> Tensor:
    x = layers.mlp(w, "reward", encode(w, config, blueprint.observations, inputs, learning=learning), config)
    return layers.dense(w, "arms", x, blueprint.heads[0].width, gain=0.1)


def _play(
    collector: Collector, rng: np.random.Generator, config: BanditConfig, blueprint: Blueprint, epsilon: float
) -> Rollout:
    rollout = collector.collect(rng, config.rollout_steps, temperature=blueprint.temperature, epsilon=epsilon)
    if not rollout.ended.all():
        raise InputError(f"At step {collector.step:,} an episode went on past one step. A bandit's episodes must not.")
    return rollout


class LinearLearner:
    """A ridge regression for each arm: LinUCB (Li et al., 2010) or Thompson sampling (Agrawal and Goyal, 2013)."""

    replay = None

    def __init__(self, config: BanditConfig, network: Network, variables: Variables) -> None:
        self._config, self._blueprint, self._variables = config, network.blueprint, variables
        size, arms = variables[_THETA].shape
        self._gram = tf.Variable(np.zeros((arms, size, size)), trainable=False)
        self._moment = tf.Variable(np.zeros((arms, size, 1)), trainable=False)
        self.saved: dict[str, Any] = {"gram": self._gram, "moment": self._moment}
        self._read = reader(variables)
        floats = [OBSERVATION + x.tensor for x in self._blueprint.observations if x.tensor_type.dtype == "float32"]
        self._limits = {name: normalizer.OutlierLimit() for name in (*floats, "rewards")}
        self._held_back: dict[str, Array] = {}
        self._update_for = functools.cache(lambda _: compiled(self._regress))  # A log's last batch is short.

    def iterate(self, collector: Collector, rng: np.random.Generator) -> dict[str, float]:
        collector.actor.use(self._read())
        return self.learn(_play(collector, rng, self._config, self._blueprint, self._blueprint.epsilon))

    def learn(self, rollout: Rollout) -> dict[str, float]:
        """Holds an outlier back until others like it have come. Clipping it would bias the regression for good."""
        steps = as_rows(rollout.inputs | rollout.draws | {"rewards": rollout.rewards})
        limits = {name: limit.updated(steps[name]) for name, limit in self._limits.items()}
        if self._held_back:
            steps = {name: np.concatenate([self._held_back[name], rows]) for name, rows in steps.items()}
        within = [(np.abs(steps[name]) <= limit).reshape(len(steps[name]), -1).all(1) for name, limit in limits.items()]
        is_usual = np.all(within, axis=0)
        self._held_back = {name: rows[~is_usual] for name, rows in steps.items()}
        return dict(self._update_for(len(is_usual))(steps | {"is_usual": is_usual.astype(np.float32)}))

    def _regress(self, steps: Mapping[str, Tensor]) -> Metrics:
        theta, head = self._variables[_THETA], self._blueprint.heads[0]
        size, arms = theta.shape
        x = _features(lookup(self._variables), self._config, self._blueprint, steps)
        pulled = tf.one_hot(steps[DRAW + head.action.tensor][:, 0], arms) * steps["is_usual"][:, None]
        error = tf.reduce_mean(tf.square(tf.reduce_sum((x @ theta - steps["rewards"][:, None]) * pulled, axis=1)))

        x, pulled, rewards = (tf.cast(each, tf.float64) for each in (x, pulled, steps["rewards"]))
        by_arm = tf.transpose(pulled)[:, None, :] * tf.transpose(x)  # [arms, size, steps]
        gram = self._gram.assign_add(by_arm @ x) + self._config.ridge * np.eye(size)
        moment = self._moment.assign_add(by_arm @ rewards[:, None])
        # With gram = L Lᵀ, the variance of an estimate at x is |L⁻¹ x|², which no rounding can make negative.
        lower = tf.linalg.cholesky(gram)
        inverse = tf.linalg.triangular_solve(lower, tf.eye(size, batch_shape=[arms], dtype=tf.float64))
        theta.assign(tf.cast(tf.transpose(tf.linalg.cholesky_solve(lower, moment)[:, :, 0]), tf.float32))
        self._variables[_ROOT].assign(tf.cast(tf.reshape(tf.transpose(inverse, [2, 0, 1]), [size, -1]), tf.float32))
        return {LOSS: error}


class NeuralLearner:
    """A network that predicts each arm's reward, explored by epsilon-greedy or Boltzmann sampling."""

    def __init__(self, config: BanditConfig, network: Network, variables: Variables) -> None:
        self._config, self._blueprint, self._variables = config, network.blueprint, variables
        self._optimizer = Adam(variables, config.max_grad_norm, config.jit)
        self.saved: dict[str, Any] = {"optimizer": self._optimizer}
        self.replay = ReplayBuffer(config.replay_size, config.envs)
        self._read = reader(variables)
        self._observe = compiled(self._observe_warmup)
        self._update = compiled(lambda batches: self._optimizer.minimize_on(self._losses, batches))

    def iterate(self, collector: Collector, rng: np.random.Generator) -> dict[str, float]:
        config, before = self._config, collector.step
        collector.actor.use(self._read())
        epsilon = 1.0 if before < config.warmup_steps else self._blueprint.epsilon
        rollout = _play(collector, rng, config, self._blueprint, epsilon)
        return self.learn(rollout, rng, before, before / config.steps) | {"Policy/Epsilon": epsilon}

    def learn(self, rollout: Rollout, rng: np.random.Generator, before: int, progress: float) -> dict[str, float]:
        """Learns from a rollout.

        `before` is the number of earlier steps, and `progress` their share of the schedule.
        """
        config, rewards = self._config, self.replay.reward_limit.clipped(rollout.rewards)
        # Statistics are updated only in warm-up, so that the network's units stay fixed afterwards.
        if before < config.warmup_steps:
            self._observe(rollout.inputs | {"rewards": rewards})
        self.replay.add(dataclasses.replace(rollout, rewards=rewards, next_inputs={}))
        learning_rate = scheduled(config.learning_rate, config.learning_rate_schedule, progress)
        batches = self.replay.sample(rng, (config.updates, config.batch_size))
        return {**self._update(batches | {LEARNING_RATE: np.float32(learning_rate)}), LEARNING_RATE: learning_rate}

    def _observe_warmup(self, steps: Mapping[str, Tensor]) -> None:
        normalizer.observe_inputs(self._variables, steps)
        normalizer.observe(self._variables, "reward", steps["rewards"])

    def _losses(self, weights: Variables, batch: Mapping[str, Tensor]) -> Metrics:
        w, head = lookup(weights), self._blueprint.heads[0]
        mean, stddev = normalizer.moments(w, "reward", ())
        predicted = _scaled_rewards(w, self._config, self._blueprint, batch, learning=True)
        pulled = tf.reduce_sum(predicted * tf.one_hot(batch[DRAW + head.action.tensor][:, 0], head.width), axis=1)
        return {LOSS: tf.reduce_mean(tf.square(pulled - (batch["rewards"] - mean) / stddev))}
