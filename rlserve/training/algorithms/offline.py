"""Trains a bandit on logged decisions, with no environment.

Every agent regresses an arm's reward on the context. The logging policy chose the arm from that context alone, so
the regression needs no importance weights.
"""

import contextlib
import warnings

import numpy as np

from rlserve.training.algorithms.bandits import LinearLearner, NeuralLearner
from rlserve.training.algorithms.logged_steps import ARM, REWARD, LoggedSteps
from rlserve.training.checkpoints.run_state import RunState
from rlserve.training.checkpoints.run_writer import Job, RunWriter
from rlserve.training.config import DEFAULT_EPSILON, BanditConfig
from rlserve.training.monitoring.interrupts import Stopped, deferred_interrupt
from rlserve.training.monitoring.progress import Display
from rlserve.training.rollout.collector import Rollout
from rlserve_exporters.sampling.onnx.sampler import DRAW

_LINEAR_BATCH = 4096


def kept_epsilon(config: BanditConfig, steps: LoggedSteps) -> float | None:
    """Returns the log's most common epsilon, if usable. A policy that stops exploring makes the next log useless."""
    ((epsilon, temperature), _), *_ = steps.exploration.most_common()
    if 0 < epsilon < 1:
        return epsilon
    # An epsilon of 1 would ignore what was learned, and LinUCB has no temperature to explore with.
    return DEFAULT_EPSILON if (epsilon or temperature) and config.agent == "linucb" else None


def run(job: Job, steps: LoggedSteps) -> None:
    """Trains on the steps. A linear agent uses each once; a network repeats them to reach at least `config.steps`.

    A checkpoint records the decisions that it has learned from, so a resumed run counts none twice.
    """
    config, action, used = job.config, job.spaces.actions[0], len(steps.decisions)
    assert isinstance(config, BanditConfig)
    if not used:
        return
    if unseen := (np.flatnonzero(steps.pulls == 0) + np.array(action.start)).tolist():
        warnings.warn(f"The log has no reward for the arms {unseen}. Log with a higher epsilon.", stacklevel=1)
    state = RunState(config, job.spaces, job.resume_from)
    learner, start = state.learner, int(state.step)
    assert isinstance(learner, LinearLearner | NeuralLearner)
    total = used if config.is_linear else max(used, config.steps)
    size = _LINEAR_BATCH if config.is_linear else config.envs * config.rollout_steps
    total += 0 if config.is_linear else -total % size
    rng, done = np.random.default_rng([config.seed, start]), 0
    writer = RunWriter(job, state)
    statistics = writer.statistics

    def save() -> None:
        # A network that stops early has passes left, so its decisions are not recorded.
        if config.is_linear or done == total:
            state.add_decisions(steps.decisions[:done])
        writer.save(start + done)

    with (
        deferred_interrupt() as stop_if_asked,
        contextlib.closing(Display(job.folder.name, start, start + total)) as display,
    ):
        for batch in steps.batches(size, total):
            columns = 1 if config.is_linear else config.envs
            shaped = {name: x.reshape(-1, columns, *x.shape[1:]) for name, x in batch.items()}
            arms, rewards = shaped.pop(ARM), shaped.pop(REWARD)
            ended = np.ones(rewards.shape, np.bool_)
            rollout = Rollout(shaped, {}, {DRAW + action.tensor: arms}, rewards, ended, ended)
            before, done = done, done + rewards.size
            if isinstance(learner, LinearLearner):
                statistics.add(learner.learn(rollout))
            else:
                statistics.add(learner.learn(rollout, rng, start + before, before / total))
            every = config.summary_freq or config.save_freq
            if done // every > before // every or done == total:
                display.log(start + done, statistics.write(start + done))
            display.advance(start + done, ())
            try:
                stop_if_asked()
            except Stopped:
                save()
                raise
        save()
