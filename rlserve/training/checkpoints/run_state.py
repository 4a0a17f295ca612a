"""Everything that a run's checkpoint keeps."""

import math
from pathlib import Path

import numpy as np
import tensorflow as tf

from rlserve.training.algorithms import learners
from rlserve.training.checkpoints.stored_run import encode_run, learnt_decisions, read_run, run_checkpoint
from rlserve.training.config import NETWORK_KEYS, AnyConfig
from rlserve.training.nn.network import create_variables
from rlserve.training.nn.weights import reader
from rlserve_exporters.description.spaces import Spaces
from rlserve_exporters.from_tensorflow.saved_model import file_errors
from rlserve_runtime.errors import Error, IncompatibleModelError
from rlserve_runtime.support import schema
from rlserve_runtime.support.arrays import Array, all_finite


class RunState:
    def __init__(self, config: AnyConfig, spaces: Spaces, resume_from: Path | None) -> None:
        self.network = learners.build_network(config, spaces)
        self.variables = create_variables(self.network, config.seed)
        self.read_weights = reader(self.variables)
        self.learner = learners.build_learner(config, self.network, self.variables)
        self.step = tf.Variable(0, dtype=tf.int64, trainable=False)
        self.best_return = -math.inf  # Not stored: a resumed run measures it again, as its evaluation may differ.
        self.lesson = tf.Variable(0, trainable=False)
        description = tf.Variable("", trainable=False)
        counters = {"step": self.step, "lesson": self.lesson}
        self._checkpoint = run_checkpoint(weights=self.variables, run=description, **counters, **self.learner.saved)
        if resume_from:
            self._checkpoint.read(resume_from).expect_partial()
            _require_same_network(read_run(resume_from).config, config)
            self.lesson.assign(min(int(self.lesson), max(0, len(config.lessons) - 1)))
        description.assign(encode_run(config, spaces))
        self._decisions = learnt_decisions(resume_from)
        self.add_decisions(self._decisions[:0])

    def add_decisions(self, decisions: Array) -> None:
        """Records logged decisions as learned. The checkpoint gets a variable for them only if there are any."""
        joined = np.concatenate([self._decisions, decisions])
        self._decisions = joined[np.argsort(joined["hash"])]
        if self._decisions.size:
            self._checkpoint.decisions = tf.Variable(self._decisions.tobytes(), trainable=False)

    def write(self, step: int, prefix: Path) -> None:
        if not all(map(all_finite, self.read_weights().values())):
            raise Error(f"At step {step:,} the weights became NaN or infinite. Lower learning_rate.")
        self.step.assign(step)
        with file_errors(prefix):
            self._checkpoint.write(str(prefix))


def _require_same_network(trained: AnyConfig, config: AnyConfig) -> None:
    before, after = schema.plain(trained), schema.plain(config)
    for key in NETWORK_KEYS:
        if before.get(key) != after.get(key):
            raise IncompatibleModelError(
                f"The run was trained with {key} = {before[key]!r}, and its weights mean nothing with {after[key]!r}. "
                "Resume without that setting, or start another --run-id."
            )
