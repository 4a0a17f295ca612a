"""Proximal policy optimisation (Schulman et al., 2017): collect, estimate advantages, take clipped steps."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from rlserve.training import heads, layers, normalizer, returns
from rlserve.training.collector import Collector, Rollout
from rlserve.training.config import PPOConfig
from rlserve.training.encoder import encode
from rlserve.training.network import Network
from rlserve.training.optimizer import LOSS, Adam, Metrics, compiled, scheduled
from rlserve.training.spaces import Spaces
from rlserve.training.weights import Variables, Weights, lookup, values_of
from rlserve_exporters.blueprint import Blueprint
from rlserve_exporters.onnx_graph.sampler import DRAW
from rlserve_exporters.tf_graph.distributions import Tensor
from rlserve_runtime.arrays import Array
from rlserve_runtime.manifest import NEXT_STATE, STATE, State, TensorType

MEMORY = "memory"


def network(config: PPOConfig, spaces: Spaces) -> Network:
    """An actor and a critic with their own hidden layers, over one encoder and one memory."""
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
            h, outputs[NEXT_STATE + MEMORY] = layers.recurrent_step(
                w, MEMORY, config.memory, x, inputs[STATE + MEMORY]
            )
            x = tf.concat([x, h], axis=1)
        parameters, values = _actor_and_critic(w, config, blueprint, x)
        # The critic learns in scaled rewards. The policy file reports the environment's own.
        scale = normalizer.moments(w, "return", ())[1]
        return outputs | parameters | {"value": tf.reshape(values[:, :1], [-1]) * scale}

    return Network(blueprint, step)


def _actor_and_critic(
    w: Weights, config: PPOConfig, blueprint: Blueprint, x: Tensor
) -> tuple[dict[str, Tensor], Tensor]:
    parameters = heads.parameters(w, blueprint.heads, layers.mlp(w, "actor", x, config))
    return parameters, layers.dense(w, "value", layers.mlp(w, "critic", x, config), 1, gain=1)


class PPO:
    def __init__(self, config: PPOConfig, network: Network, variables: Variables) -> None:
        self._config, self._blueprint, self._variables = config, network.blueprint, variables
        self._optimizer = Adam(variables, config.max_grad_norm)
        self.saved: dict[str, Any] = {"optimizer": self._optimizer}
        self._length = config.sequence_length if network.blueprint.state else 1
        self._returns_so_far = np.zeros(config.envs)
        self._assess = compiled(self._assess_steps, jit=False)
        self._update = compiled(self._update_epochs, config.jit)

    def iterate(self, collector: Collector, rng: np.random.Generator) -> dict[str, float]:
        config, progress = self._config, collector.step / self._config.steps
        collector.actor.use(values_of(self._variables))
        rollout = collector.collect(config.rollout_steps)

        batch, metrics = self._prepare(rollout)
        sequences = len(batch["advantages"])
        size = max(1, min(sequences, config.batch_size // self._length))
        orders = [rng.permutation(sequences)[: sequences - sequences % size] for _ in range(config.epochs)]
        rates = {
            "Policy/Learning Rate": scheduled(config.learning_rate, config.learning_rate_schedule, progress),
            "clip": scheduled(config.clip, config.clip_schedule, progress),
            "entropy": scheduled(config.entropy_weight, config.entropy_schedule, progress),
        }
        minibatches = np.reshape(orders, (-1, size)).astype(np.int32)
        metrics |= self._update(batch, minibatches, np.array(list(rates.values()), np.float32))

        # Only now, so that the update saw the observations as the acting policy did.
        normalizer.observe_inputs(self._variables, rollout.inputs)
        return metrics | {"Policy/Learning Rate": rates["Policy/Learning Rate"]}

    def _prepare(self, rollout: Rollout) -> tuple[dict[str, Array], dict[str, Any]]:
        """Adds advantages and the acting policy's outputs, and cuts it all into `[sequences, length, ...]`."""
        config, shape = self._config, rollout.rewards.shape
        rewards, scale = rollout.rewards, np.float32(1)
        if config.scale_rewards:
            sums = returns.running_returns(rewards, rollout.ended, config.gamma, self._returns_so_far)
            scale = np.float32(normalizer.observe(self._variables, "return", sums))
            rewards = np.clip(rewards / scale, -normalizer.CLIP, normalizer.CLIP)

        flat = tf.nest.map_structure(
            lambda x: x.reshape(-1, *x.shape[2:]), (rollout.inputs | rollout.draws, rollout.next_inputs)
        )
        old = {name: x.reshape(*shape, *x.shape[1:]) for name, x in self._assess(*flat).items()}
        values, next_values = old.pop("values")[..., 0], old.pop("next_values")[..., 0]
        advantages = returns.advantages(
            rewards, values, next_values, rollout.terminated, rollout.ended, config.gamma, config.gae_lambda
        )
        starts = np.concatenate([np.zeros_like(rollout.ended[:1]), rollout.ended[:-1]]).astype(np.float32)
        steps = rollout.inputs | rollout.draws | old
        steps |= {"advantages": advantages, "targets": (advantages + values)[..., None], "starts": starts}
        batch = {name: x.swapaxes(0, 1).reshape(-1, self._length, *x.shape[2:]) for name, x in steps.items()}
        if self._blueprint.state:  # A sequence goes on from the state that its first step had when acting.
            batch[STATE + MEMORY] = batch[STATE + MEMORY][:, :1]
        return batch, {"Policy/Extrinsic Value Estimate": values.mean() * scale}

    def _assess_steps(
        self, steps: Mapping[str, Tensor], following: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        """The acting policy's parameters, log-probabilities and values, for steps `[N, ...]` in any order."""
        parameters, values = self._forward(steps, length=1)
        first = self._blueprint.heads[0].parameters[0]
        batched = {name: x + 0 * parameters[first][:, :1] for name, x in parameters.items()}
        log_prob = self._log_prob(self._distributions(parameters, steps), steps)
        return batched | {
            "log_prob": log_prob,
            "values": values,
            "next_values": self._forward(following, 1)[1],
        }

    def _update_epochs(self, batch: Mapping[str, Tensor], minibatches: Tensor, rates: Tensor) -> Metrics:
        learning_rate, clip, entropy_weight = tf.unstack(rates)

        def objective(index: Tensor) -> Metrics:
            picked = {name: tf.gather(x, minibatches[index]) for name, x in batch.items()}
            steps = {name: tf.reshape(x, [-1, *x.shape[2:]]) for name, x in picked.items()}
            parameters, values = self._forward(steps, self._length)
            new, old = self._distributions(parameters, steps), self._distributions(steps, steps)

            mean, variance = tf.nn.moments(steps["advantages"], axes=[0])
            advantages = (steps["advantages"] - mean) / (tf.sqrt(variance) + 1e-8)
            ratio = tf.exp(tf.minimum(self._log_prob(new, steps) - steps["log_prob"], 20.0))
            gains = tf.minimum(ratio * advantages, tf.clip_by_value(ratio, 1 - clip, 1 + clip) * advantages)
            policy_loss = -tf.reduce_mean(gains)
            value_loss = tf.reduce_mean(tf.reduce_sum(tf.square(values - steps["targets"]), axis=1))
            entropy = tf.reduce_mean(tf.add_n([each.entropy() for each in new]))
            loss = policy_loss + self._config.value_weight * value_loss
            return {
                LOSS: loss - entropy_weight * entropy if self._config.entropy_weight else loss,
                "Losses/Policy Loss": policy_loss,
                "Losses/Value Loss": value_loss,
                "Policy/Entropy": entropy,
                "Policy/KL": tf.reduce_mean(tf.add_n([a.kl(b) for a, b in zip(old, new, strict=True)])),
                "Policy/Clip Fraction": tf.reduce_mean(tf.cast(tf.abs(ratio - 1) > clip, tf.float32)),
            }

        return self._optimizer.minimize(objective, minibatches.shape[0], learning_rate)

    def _forward(self, steps: Mapping[str, Tensor], length: int) -> tuple[dict[str, Tensor], Tensor]:
        """The network over sequences laid end to end, with one row of state for each sequence."""
        config, w = self._config, lookup(self._variables)
        x = encode(w, config, self._blueprint.observations, steps, learning=True)
        if self._blueprint.state and length == 1:
            x = tf.concat(
                [x, layers.recurrent_step(w, MEMORY, config.memory, x, steps[STATE + MEMORY])[0]], axis=1
            )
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
