"""The run loop that every algorithm shares: learn, evaluate, write statistics, save."""

import contextlib
import math

import numpy as np

from rlserve.training.checkpoints import run_folder
from rlserve.training.checkpoints.checkpoint import opened, stored_value
from rlserve.training.checkpoints.run_state import RunState
from rlserve.training.checkpoints.run_writer import Job, RunWriter
from rlserve.training.config import AnyConfig
from rlserve.training.monitoring.interrupts import Stopped, deferred_interrupt
from rlserve.training.monitoring.progress import Display
from rlserve.training.nn.optimizer import LOSS
from rlserve.training.rollout import curriculum
from rlserve.training.rollout.actor import Actor
from rlserve.training.rollout.collector import Collector, naming_step
from rlserve.training.rollout.evaluator import Evaluator
from rlserve.training.rollout.flat_env import FlatEnv
from rlserve.training.rollout.vector_envs import EnvFactory, distinct, vectorize
from rlserve_runtime.errors import Error


def run(job: Job, make_env: EnvFactory, on_ray: bool) -> None:
    config = job.config
    state = RunState(config, job.spaces, job.resume_from)
    start = int(state.step)
    if start >= config.steps:
        return
    actor = Actor(state.network, state.variables, config.threads)
    rng = np.random.default_rng([config.seed, start])
    with contextlib.ExitStack() as stack:
        factory = distinct(make_env)
        with naming_step(start):
            if on_ray:
                from rlserve.training.rollout.ray_envs import RayEnvs

                envs = RayEnvs(make_env, job.spaces, config.envs)
            else:
                envs = vectorize(make_env if config.subprocess else factory, job.spaces, config.envs, config.subprocess)
        stack.callback(envs.close)
        envs.call("configure", curriculum.parameters(config.lessons, int(state.lesson)))
        evaluator = None
        if config.eval_freq:
            evaluator = Evaluator(stack.enter_context(FlatEnv(factory(), job.spaces)), actor, config)
            if job.resume_from and (best := run_folder.checkpoint_at(job.folder / run_folder.BEST)):
                with opened(best) as (_, stored):
                    weights = {name: stored_value(stored, f"weights/{name}") for name in state.variables}
                with naming_step(start):
                    state.best_return = evaluator.mean_return(weights)

        stop_if_asked, writer = stack.enter_context(deferred_interrupt()), RunWriter(job, state)
        display = stack.enter_context(contextlib.closing(Display(job.folder.name, start, config.steps)))
        collector, has_learnt = Collector(envs, actor, writer.statistics, rng, start, stop_if_asked), False
        try:
            try:
                while collector.step < config.steps:
                    has_learnt |= _iterate(config, state, collector, evaluator, writer, display, rng)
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
    rng: np.random.Generator,
) -> bool:
    """Runs one iteration, and returns whether it updated the weights. Saving waits for that, as in DQN's warm-up."""
    statistics, before = writer.statistics, collector.step
    metrics = state.learner.iterate(collector, rng)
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
            score = evaluator.mean_return(state.read_weights())
        statistics.add({"Evaluation/Return": score})
        if score >= state.best_return:
            state.best_return = score
            writer.save_as_best(step)
    if is_worth_saving and due(config.save_freq):
        writer.save(step)
    if due(config.save_freq) or due(config.summary_freq):
        display.log(step, statistics.write(step))
    display.advance(step, collector.recent_returns)
    return has_learnt
