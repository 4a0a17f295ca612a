import numpy as np
import tensorflow as tf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import rlserve
from rlserve.evaluation.episodes import play

TINY = {"steps": 64, "envs": 2, "rollout_steps": 16, "hidden": [8], "batch_size": 16, "jit": False, "eval_freq": 0}
"""A run that takes a second and learns nothing."""


def train_and_load(folder, algorithm, env, **settings):
    run = rlserve.train(algorithm, env, dir=folder, **{"jit": False, "eval_freq": 0, **settings})
    return rlserve.load(rlserve.export(run, folder / "policy.onnx"))


def mean_return(policy, env, episodes=50, deterministic=True):
    played = play(policy, env, episodes=episodes, seed=0, deterministic=deterministic, max_steps=1000)
    return np.mean([episode.total_reward for episode in played])


def stored(run):
    """The last checkpoint's variables by path, read with TensorFlow alone."""
    reader = tf.train.load_checkpoint(tf.train.latest_checkpoint(run))
    keys = [key for key in reader.get_variable_to_shape_map() if key.endswith("VARIABLE_VALUE")]
    return {key.removesuffix("/.ATTRIBUTES/VARIABLE_VALUE"): reader.get_tensor(key) for key in keys}


def curves(run):
    """`{tag: {step: value}}`, as TensorBoard reads it."""
    events = EventAccumulator(str(run.parents[1] / "summaries" / run.name)).Reload()
    return {tag: {each.step: each.value for each in events.Scalars(tag)} for tag in events.Tags()["scalars"]}
