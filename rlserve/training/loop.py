"""The run loop that every algorithm shares: learn, evaluate, write statistics, save."""

import contextlib
import json
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tensorflow as tf

from rlserve.training import algorithms, curriculum, run_folder
from rlserve.training.actor import Actor
from rlserve.training.checkpoint import opened, stored_value
from rlserve.training.collector import Collector, naming_step
from rlserve.training.config import AnyConfig
from rlserve.training.evaluator import Evaluator
from rlserve.training.flat_env import EnvFactory, FlatEnv, vectorize
from rlserve.training.interrupts import Stopped, deferred_interrupt
from rlserve.training.network import create_variables
from rlserve.training.progress import Display
from rlserve.training.spaces import Spaces
from rlserve.training.statistics import Statistics, remove_summaries
from rlserve.training.stored_run import encode_run, run_checkpoint
from rlserve.training.weights import reader
from rlserve_runtime import atomic, schema
from rlserve_runtime.arrays import all_finite
from rlserve_runtime.errors import Error


@dataclass(frozen=True)
class Job:
    """Attributes:
    resume_from: The checkpoint to go on from. With None, the folders start afresh.
    """

    config: AnyConfig
    spaces: Spaces
    factory: EnvFactory
    folder: Path
    summaries: Path
    resume_from: Path | None


class Run:
    """Everything that a checkpoint keeps."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self.network = algorithms.build_network(job.config, job.spaces)
        self.variables = create_variables(self.network, job.config.seed)
        self.read_weights = reader(self.variables)
        self.learner = algorithms.build_learner(job.config, self.network, self.variables)
        self.step = tf.Variable(0, dtype=tf.int64, trainable=False)
        self.best_return = tf.Variable(-math.inf, dtype=tf.float64, trainable=False)
        self.lesson = tf.Variable(0, trainable=False)
        description = tf.Variable("", trainable=False)
        self._checkpoint = run_checkpoint(
            weights=self.variables,
            run=description,
            step=self.step,
            best_return=self.best_return,
            lesson=self.lesson,
            **self.learner.saved,
        )
        if job.resume_from:
            self._checkpoint.read(job.resume_from).expect_partial()
        description.assign(encode_run(job.config, job.spaces))

    def save(self, step: int, *, best: bool = False) -> None:
        if not all(map(all_finite, self.read_weights().values())):
            raise Error(f"At step {step:,} the weights became NaN or infinite. Lower learning_rate.")
        self.step.assign(step)
        folder = self._job.folder / run_folder.BEST if best else self._job.folder
        run_folder.add_checkpoint(folder, step, self._write, 1 if best else self._job.config.keep_checkpoints)

    def _write(self, prefix: Path) -> None:
        try:
            self._checkpoint.write(str(prefix))
        except tf.errors.OpError as error:
            raise OSError(error.message) from error


def run(job: Job) -> None:
    config = job.config
    state = Run(job)
    start = int(state.step)
    if start >= config.steps:
        return
    actor = Actor(state.network, state.variables, config.threads)
    rng = np.random.default_rng([config.seed, start])
    with contextlib.ExitStack() as stack:
        envs = vectorize(job.factory, job.spaces, config.envs, config.subprocess)
        stack.callback(envs.close)
        envs.call("configure", curriculum.parameters(config.lessons, int(state.lesson)))
        evaluator = None
        if config.eval_freq:
            evaluator = Evaluator(stack.enter_context(FlatEnv(job.factory(), job.spaces)), actor, config)

        # All that could be refused has been tried. Only now may an earlier run be replaced.
        stop_if_asked = stack.enter_context(deferred_interrupt())
        _prepare_folders(job, state)
        statistics = stack.enter_context(contextlib.closing(Statistics(job.summaries, start)))
        display = stack.enter_context(contextlib.closing(Display(job.folder.name, start, config.steps)))
        collector = Collector(envs, actor, statistics, rng, start, stop_if_asked)
        try:
            while collector.step < config.steps:
                _iterate(config, state, collector, evaluator, statistics, display, rng)
        except Stopped:
            state.save(collector.step)
            display.log(collector.step, statistics.write(collector.step))
            raise
        except Error as error:
            error.args = (f"{error} The last good checkpoint is {run_folder.find_checkpoint(job.folder)}.",)
            raise


def _iterate(
    config: AnyConfig,
    state: Run,
    collector: Collector,
    evaluator: Evaluator | None,
    statistics: Statistics,
    display: Display,
    rng: np.random.Generator,
) -> None:
    before = collector.step
    metrics = state.learner.iterate(collector, rng)
    step = collector.step
    if bad := [tag for tag, value in metrics.items() if not math.isfinite(value)]:
        raise Error(
            f"At step {step:,}, {bad[0]} became {metrics[bad[0]]}. "
            "Lower learning_rate, or check the size of the rewards."
        )
    statistics.add(metrics)

    def due(every: int | None) -> bool:
        return bool(every and (step // every > before // every or step >= config.steps))

    if config.lessons:
        lesson = int(state.lesson)
        if lesson + 1 < len(config.lessons) and curriculum.is_passed(
            config.lessons[lesson], step / config.steps, collector.recent_returns
        ):
            lesson = int(state.lesson.assign_add(1))
            collector.start_lesson(config.lessons[lesson].parameters)
        statistics.set("Environment/Lesson", lesson)
    if evaluator and due(config.eval_freq):
        with naming_step(step):
            score = evaluator.mean_return(state.read_weights())
        statistics.add({"Evaluation/Return": score})
        if score >= float(state.best_return):
            state.best_return.assign(score)
            state.save(step, best=True)
    if due(config.save_freq):
        state.save(step)
    if due(config.save_freq) or due(config.summary_freq):
        display.log(step, statistics.write(step))
    display.advance(step, collector.recent_returns)


def _prepare_folders(job: Job, state: Run) -> None:
    best = job.folder / run_folder.BEST
    if job.resume_from is None:
        run_folder.remove_checkpoints(best)
        run_folder.remove_checkpoints(job.folder)
        remove_summaries(job.summaries)
        state.save(0)
    elif found := run_folder.checkpoints(best):  # It may be newer than the checkpoint that is resumed.
        with opened(found[max(found)]) as (_, stored):
            state.best_return.assign(stored_value(stored, "best_return"))
    atomic.write_bytes(job.folder / "config.json", json.dumps(schema.plain(job.config), indent=2).encode() + b"\n")
