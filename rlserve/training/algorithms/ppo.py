"""Proximal policy optimisation (Schulman et al., 2017): collect, estimate advantages, take clipped steps."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from rlserve.training.algorithms import curiosity, returns
from rlserve.training.config import PPOConfig
from rlserve.training.nn import heads, layers, normalizer
from rlserve.training.nn.compiled import compiled
from rlserve.training.nn.encoder import encode
from rlserve.training.nn.network import Network, blank_inputs
from rlserve.training.nn.optimizer import LEARNING_RATE, LOSS, Adam, Metrics, scheduled
from rlserve.training.nn.weights import Variables, Weights, create, lookup, reader
from rlserve.training.rollout.collector import NEXT, Collector, Rollout, as_rows, next_inputs
from rlserve_exporters.description.blueprint import Blueprint
from rlserve_exporters.description.spaces import Spaces
from rlserve_exporters.sampling.onnx.sampler import DRAW
from rlserve_exporters.sampling.tensorflow.distributions import Tensor
from rlserve_runtime.format.manifest import NEXT_STATE, OBSERVATION, STATE, State, TensorType
from rlserve_runtime.support.arrays import Array

MEMORY = "memory"


def network(config: PPOConfig, spaces: Spaces) -> Network:
    """Builds an actor and a critic with their own hidden layers, over a shared encoder and memory."""
    memory = State(name=MEMORY, tensor=MEMORY, shape=layers.state_shape(config.memory, config.memory_size))
    blueprint = Blueprint(
        observations=spaces.observations,
        heads=tuple(heads.head_for(action, config.distribution) for action in spaces.actions),
        state=() if config.memory == "none" else (memory,),
        extras={"value": TensorType("float32", ())},
    )

    def step(w: Weights, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        x, outputs = encode(w, config, spaces.observations, inputs), {}
        if blueprint.state:
            h, outputs[NEXT_STATE + MEMORY] = layers.recurrent_step(w, MEMORY, config.memory, x, inputs[STATE + MEMORY])
            x = tf.concat([x, h], axis=1)
        parameters, values = _actor_and_critic(w, config, blueprint, x)
        # The critic learns in scaled rewards. The policy file reports the environment's own.
        scale = normalizer.magnitude(w, "return")
        return outputs | parameters | {"value": tf.reshape(values[:, :1], [-1]) * scale}

    return Network(blueprint, step)


def _actor_and_critic(
    w: Weights, config: PPOConfig, blueprint: Blueprint, x: Tensor
) -> tuple[dict[str, Tensor], Tensor]:
    parameters = heads.parameters(w, blueprint.heads, layers.mlp(w, "actor", x, config))
    return parameters, layers.dense(
        w, "value", layers.mlp(w, "critic", x, config), 2 if config.curiosity else 1, gain=1
    )


class PPO:
    """The PPO learner. With curiosity it has two reward streams, extrinsic and intrinsic, and a value for each."""

    replay = None

    def __init__(self, config: PPOConfig, network: Network, variables: Variables) -> None:
        self._config, self._blueprint = config, network.blueprint
        self._curiosity = create(self._use_curiosity, config.seed + 1, beside=variables) if config.curiosity else {}
        self._variables = variables | self._curiosity
        self._optimizer = Adam(self._variables, config.max_grad_norm, config.jit)
        self.saved: dict[str, Any] = {"optimizer": self._optimizer, "curiosity": self._curiosity}
        self._length = min(config.sequence_length, config.rollout_steps) if network.blueprint.state else 1
        self._returns_so_far = np.zeros((2, config.envs))
        self._read, self._limit = reader(variables), normalizer.OutlierLimit()
        self._assess, self._update = compiled(self._assess_steps), compiled(self._update_epochs)
        self._curiosity_scale = compiled(lambda given: {"scale": self._rescale("curiosity_return", given["sums"])})

    def iterate(self, collector: Collector, rng: np.random.Generator) -> dict[str, float]:
        config, progress = self._config, collector.step / self._config.steps
        collector.actor.use(self._read())
        batch, metrics = self._prepare(collector.collect(rng, config.rollout_steps))

        sequences = len(batch["advantages"])
        size = max(1, min(sequences, config.batch_size // self._length))
        orders = [rng.permutation(sequences)[: sequences - sequences % size] for _ in range(config.epochs)]
        learning_rate = scheduled(config.learning_rate, config.learning_rate_schedule, progress)
        clip = scheduled(config.clip, config.clip_schedule, progress)
        entropy_weight = scheduled(config.entropy_weight, config.entropy_schedule, progress)
        batch["rates"] = np.array([learning_rate, clip, entropy_weight], np.float32)
        batch["minibatches"] = np.reshape(orders, (-1, size)).astype(np.int32)
        return {**metrics, **self._update(batch), LEARNING_RATE: learning_rate}

    def _prepare(self, rollout: Rollout) -> tuple[dict[str, Array], dict[str, Any]]:
        """Adds advantages and the acting policy's outputs, and cuts it all into `[sequences, length, ...]`."""
        config, ended = self._config, rollout.ended
        steps = rollout.inputs | rollout.draws
        following = {NEXT + name: x for name, x in rollout.next_inputs.items()}
        rewards = self._limit.clipped(rollout.rewards)
        sums = returns.running_returns(rewards, ended, config.gamma, self._returns_so_far[0])
        assessed = self._assess(as_rows(steps | following) | {"sums": sums})
        scale = assessed.pop("scale")
        steps |= {name: x.reshape(*ended.shape, *x.shape[1:]) for name, x in assessed.items()}
        values, next_values = steps.pop("values"), steps.pop("next_values")

        def advantages(stream: int, rewards: Array, terminated: Array) -> Array:
            now, later = values[..., stream], next_values[..., stream]
            return returns.advantages(rewards, now, later, terminated, ended, config.gamma, config.gae_lambda)

        streams = [advantages(0, rewards / scale, rollout.terminated)]
        metrics = {"Policy/Extrinsic Value Estimate": values[..., 0].mean() * scale}
        if config.curiosity:
            surprise = steps.pop("surprise")
            sums = returns.running_returns(surprise, ended, config.gamma, self._returns_so_far[1])
            rewards = config.curiosity * surprise / self._curiosity_scale({"sums": sums})["scale"]
            # No state is terminal for curiosity, or the agent would learn to stay away from its goal.
            streams.append(advantages(1, rewards, np.zeros_like(ended)))
            metrics["Policy/Curiosity Reward"] = rewards.mean()
            steps |= {name: x for name, x in following.items() if name.startswith(NEXT + OBSERVATION)}
        steps["advantages"], steps["targets"] = np.sum(streams, axis=0), np.stack(streams, axis=-1) + values
        steps["starts"] = np.concatenate([np.zeros_like(ended[:1]), ended[:-1]]).astype(np.float32)

        batch = {name: x.swapaxes(0, 1).reshape(-1, self._length, *x.shape[2:]) for name, x in steps.items()}
        if self._blueprint.state:  # Each sequence starts from the state that its first step had when acting.
            batch[STATE + MEMORY] = batch[STATE + MEMORY][:, :1]
        return batch, metrics

    def _rescale(self, name: str, sums: Tensor) -> Tensor:
        normalizer.observe(self._variables, name, sums)
        return normalizer.magnitude(lookup(self._variables), name)

    def _assess_steps(self, steps: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Returns the acting policy's parameters, log-probabilities and values, for steps `[N, ...]` in any order.

        It also takes in the running returns, and gives the rewards' new scale.
        """
        w, following = lookup(self._variables), next_inputs(steps)
        parameters, values = self._forward(w, steps, length=1)
        results = {name: tf.broadcast_to(x, [values.shape[0], x.shape[-1]]) for name, x in parameters.items()}
        results["log_prob"] = self._log_prob(self._distributions(parameters, steps), steps)
        results["values"], results["next_values"] = values, self._forward(w, following, length=1)[1]
        results["scale"] = self._rescale("return", steps["sums"]) if self._config.scale_rewards else tf.ones([])
        if self._config.curiosity:
            results["surprise"] = curiosity.losses(w, self._config, self._blueprint, steps, following)[0]
        return results

    def _update_epochs(self, batch: dict[str, Tensor]) -> Metrics:
        config, minibatches = self._config, batch.pop("minibatches")
        learning_rate, clip, entropy_weight = tf.unstack(batch.pop("rates"))

        def objective(weights: Variables, index: Tensor) -> Metrics:
            picked = {name: tf.gather(x, minibatches[index]) for name, x in batch.items()}
            steps = {name: tf.reshape(x, [-1, *x.shape[2:]]) for name, x in picked.items()}
            parameters, values = self._forward(lookup(weights), steps, self._length)
            new, old = self._distributions(parameters, steps), self._distributions(steps, steps)

            mean, variance = tf.nn.moments(steps["advantages"], axes=[0])
            advantages = (steps["advantages"] - mean) / (tf.sqrt(variance) + 1e-8)
            ratio = tf.exp(tf.minimum(self._log_prob(new, steps) - steps["log_prob"], 20.0))
            gains = tf.minimum(ratio * advantages, tf.clip_by_value(ratio, 1 - clip, 1 + clip) * advantages)
            policy_loss = -tf.reduce_mean(gains)
            value_loss = tf.reduce_mean(tf.reduce_sum(tf.square(values - steps["targets"]), axis=1))
            entropy = tf.reduce_mean(tf.add_n([each.entropy() for each in new]))
            metrics = {
                LOSS: policy_loss + config.value_weight * value_loss,
                "Losses/Policy Loss": policy_loss,
                "Losses/Value Loss": value_loss,
                "Policy/Entropy": entropy,
                "Policy/KL": tf.reduce_mean(tf.add_n([a.kl(b) for a, b in zip(old, new, strict=True)])),
                "Policy/Clip Fraction": tf.reduce_mean(tf.cast(tf.abs(ratio - 1) > clip, tf.float32)),
            }
            if config.entropy_weight:
                metrics[LOSS] -= entropy_weight * entropy
            if config.curiosity:
                each = curiosity.losses(lookup(weights), config, self._blueprint, steps, next_inputs(steps))
                forward, inverse = map(tf.reduce_mean, each)
                metrics |= {
                    "Losses/Curiosity Forward Loss": forward,
                    "Losses/Curiosity Inverse Loss": inverse,
                }
                metrics[LOSS] += forward + inverse
            return metrics

        metrics = self._optimizer.minimize(objective, minibatches.shape[0], learning_rate)
        # The normalisers are updated last, so that the updates see the observations as the acting policy did.
        normalizer.observe_inputs(self._variables, batch)
        return metrics

    def _forward(self, w: Weights, steps: Mapping[str, Tensor], length: int) -> tuple[dict[str, Tensor], Tensor]:
        """Runs the network over concatenated sequences, with one row of initial state for each sequence."""
        config = self._config
        x = encode(w, config, self._blueprint.observations, steps, learning=True)
        if self._blueprint.state and length == 1:
            x = tf.concat([x, layers.recurrent_step(w, MEMORY, config.memory, x, steps[STATE + MEMORY])[0]], axis=1)
        elif self._blueprint.state:
            xs, starts = tf.reshape(x, [-1, length, x.shape[1]]), tf.reshape(steps["starts"], [-1, length])
            hs = layers.recurrent_scan(w, MEMORY, config.memory, xs, steps[STATE + MEMORY], starts)
            x = tf.concat([x, tf.reshape(hs, [-1, config.memory_size])], axis=1)
        return _actor_and_critic(w, config, self._blueprint, x)

    def _distributions(self, parameters: Mapping[str, Tensor], steps: Mapping[str, Tensor]) -> list[Any]:
        return [heads.distribution(head, parameters, steps) for head in self._blueprint.heads]

    def _log_prob(self, distributions: list[Any], steps: Mapping[str, Tensor]) -> Tensor:
        pairs = zip(distributions, self._blueprint.heads, strict=True)
        return tf.add_n([each.log_prob(steps[DRAW + head.action.tensor]) for each, head in pairs])

    def _use_curiosity(self, w: Weights) -> None:
        steps = blank_inputs(self._blueprint)
        for head in self._blueprint.heads:
            steps[DRAW + head.action.tensor] = tf.zeros([1, head.action.size], head.action.tensor_type.dtype)
        curiosity.losses(w, self._config, self._blueprint, steps, steps)
        normalizer.moments(w, "curiosity_return", ())
