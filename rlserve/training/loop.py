"""The run loop that every algorithm shares: learn, evaluate, write statistics, save."""

import contextlib
import math

import numpy as np

from rlserve.training.checkpoints import run_folder
from rlserve.training.checkpoints.run_state import RunState
from rlserve.training.checkpoints.run_writer import Job, RunWriter
from rlserve.training.checkpoints.stored_run import stored_weights
from rlserve.training.config import AnyConfig, OffPolicyConfig
from rlserve.training.monitoring.interrupts import Stopped, deferred_interrupt
from rlserve.training.monitoring.progress import Display
from rlserve.training.nn.optimizer import LOSS
from rlserve.training.rollout import curriculum
from rlserve.training.rollout.actor import Actor
from rlserve.training.rollout.collector import Collector, naming_step
from rlserve.training.rollout.evaluator import RETURN, Evaluator
from rlserve.training.rollout.sources import EnvSource
from rlserve_runtime.errors import Error


def run(job: Job, source: EnvSource) -> None:
    config = job.config
    state = RunState(config, job.spaces, job.resume_from)
    start, replay = int(state.step), state.learner.replay
    if start >= config.steps:
        return
    if replay is not None and job.resume_from and run_folder.replay_of(job.resume_from).exists():
        replay.restore(run_folder.replay_of(job.resume_from))
    actor = Actor(state.network, state.variables, config.threads)
    with contextlib.ExitStack() as stack:
        with naming_step(start):
            envs, eval_envs = source.open(config, job.spaces, stack)
        envs.configure(curriculum.parameters(config.lessons, int(state.lesson)))
        evaluator = Evaluator(eval_envs, actor, config) if eval_envs else None
        if evaluator and job.resume_from and (best := run_folder.checkpoint_at(job.folder / run_folder.BEST)):
            weights = stored_weights(best)
            with naming_step(start):
                state.best_return = evaluator.evaluate(weights)[RETURN]

        stop_if_asked = stack.enter_context(deferred_interrupt())
        writer = RunWriter(job, state, replay if isinstance(config, OffPolicyConfig) and config.save_replay else None)
        display = stack.enter_context(contextlib.closing(Display(job.folder.name, start, config.steps)))
        collector, has_learnt = Collector(envs, actor, writer.statistics, config.seed, start, stop_if_asked), False
        try:
            try:
                while collector.step < config.steps:
                    has_learnt |= _iterate(config, state, collector, evaluator, writer, display)
            except Error:
                stop_if_asked()  # The same signal may have ended the workers.
                raise
        except Stopped:
            if has_learnt:
                writer.save(collector.step)
                display.log(collector.step, writer.statistics.write(collector.step))
            raise
        except Error as error:
            last = "The run that was there is kept."
            if not writer.is_replacing:
                last = f"The last good checkpoint is {run_folder.checkpoint_at(job.folder)}."
            error.args = (f"{error} {last}",)
            raise


def _iterate(
    config: AnyConfig,
    state: RunState,
    collector: Collector,
    evaluator: Evaluator | None,
    writer: RunWriter,
    display: Display,
) -> bool:
    """Runs one iteration, and returns whether it updated the weights. Saving waits for that, as in DQN's warm-up."""
    statistics, before = writer.statistics, collector.step
    # The numbers depend on the step alone, so a resumed run draws those that it would have drawn.
    metrics = state.learner.iterate(collector, np.random.default_rng([config.seed, before]))
    step = collector.step
    if bad := [tag for tag, value in metrics.items() if not math.isfinite(value)]:
        raise Error(
            f"At step {step:,}, {bad[0]} became {metrics[bad[0]]}. "
            "Lower learning_rate, or check the size of the rewards."
        )
    statistics.add(metrics)
    has_learnt = LOSS in metrics
    is_worth_saving = has_learnt or step >= config.steps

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
    if evaluator and is_worth_saving and due(config.eval_freq):
        with naming_step(step):
            scores = evaluator.evaluate(state.read_weights())
        statistics.add(scores)
        if scores[RETURN] >= state.best_return:
            state.best_return = scores[RETURN]
            writer.save_as_best(step)
    if is_worth_saving and due(config.save_freq):
        writer.save(step)
    if due(config.save_freq) or due(config.summary_freq):
        display.log(step, statistics.write(step))
    display.advance(step, collector.recent_returns)
    return has_learnt
