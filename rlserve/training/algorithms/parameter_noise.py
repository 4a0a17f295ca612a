"""Exploration by adding noise to the weights (Plappert et al., 2018).

The noise goes only into the actor's numpy copy of the weights. The variables never hold it, so it cannot
reach a checkpoint or an export.
"""

from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from rlserve.training.nn.layers import LAYER_NORM
from rlserve.training.nn.weights import Variables
from rlserve.training.rollout.actor import Actor
from rlserve.training.rollout.collector import Rollout, as_rows
from rlserve_exporters.sampling.onnx.sampler import DRAW
from rlserve_runtime.format.manifest import Action
from rlserve_runtime.support.arrays import Array

_ADAPTATION = 1.05
_LARGEST_SCALE = 1.0


class ParameterNoise:
    def __init__(self, variables: Variables, action: Action) -> None:
        self.scale = tf.Variable(0.05, trainable=False)
        self._action = action
        # Layer normalisation gives one noise scale the same effect on every layer, so its own weights get no noise.
        self._names = [name for name, v in variables.items() if v.trainable and LAYER_NORM not in name]

    def perturbed(self, weights: Mapping[str, Array], rng: np.random.Generator) -> dict[str, Array]:
        scale = self.scale.numpy()
        noisy = {
            name: weights[name] + scale * rng.standard_normal(weights[name].shape, np.float32) for name in self._names
        }
        return {**weights, **noisy}

    def adapt(self, actor: Actor, weights: Mapping[str, Array], rollout: Rollout, epsilon: float) -> float:
        """Adjusts the noise scale so that it changes as many actions as epsilon-greedy would, and returns it.

        Args:
            rollout: The steps taken with the perturbed weights. The actor is left with the unperturbed `weights`.
        """
        taken = rollout.draws[DRAW + self._action.tensor].ravel()
        actor.use(weights)
        clean = actor.player(len(taken), {"temperature": 0.0, "epsilon": 0.0}).act(as_rows(rollout.inputs))
        changed = np.mean(clean[DRAW + self._action.tensor].ravel() != taken)
        factor = 1 / _ADAPTATION if changed > epsilon * (1 - 1 / self._action.choices) else _ADAPTATION
        return float(self.scale.assign(min(self.scale.numpy() * factor, _LARGEST_SCALE)))
