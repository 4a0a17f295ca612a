"""Races `engine="auto"` against `engine="onnxruntime"`, to show that the choice never costs speed.

    python -m benchmarks.engines [POLICY.onnx ...]

Without files it takes every kind of policy that rlserve exports, and some shapes that suit the native engine badly.
"""

import argparse
import functools
import itertools
from pathlib import Path

import numpy as np

import rlserve
from benchmarks.timing import race
from rlserve_runtime.acting.policy import file_of
from rlserve_runtime.compiler.pipeline import Compiler
from rlserve_runtime.support.extras import prepare_tensorflow
from tests.support.inputs import first_row
from tests.support.policies import every_kind, random_inputs, stored

BATCHES = (1, 2, 4, 9, 64, 4096)
MOST_WORK = 2**31  # In multiply-adds. A large network gets a smaller last batch.


def awkward_models():
    """By name, a model of one observation, that observation's shape, and the number of choices."""
    import tensorflow as tf

    rng = np.random.default_rng(0)

    def layers(*widths):
        weights = [rng.normal(0, n**-0.5, (n, m)).astype(np.float32) for n, m in itertools.pairwise(widths)]

        def apply(x):
            for each in weights[:-1]:
                x = tf.nn.relu(x @ each)
            return x @ weights[-1]

        return apply

    def attention(count, width):
        query, key, head = layers(width, width), layers(width, width), layers(width, 4)

        def apply(x):
            scores = tf.nn.softmax(tf.matmul(query(x), key(x), transpose_b=True) / width)
            return head(tf.reduce_mean(scores @ x, 1))

        return apply, [count, width], 4

    def entities(count, width):
        each, head = layers(width, 128, 128), layers(128, 4)
        return (lambda x: head(tf.reduce_max(each(x), 1))), [count, width], 4

    def filters(*shape):
        return rng.normal(0, np.prod(shape[:-1]) ** -0.5, shape).astype(np.float32)

    def convolution(inputs, outputs, size=3):
        weights = filters(size, size, inputs, outputs)
        return lambda x: tf.nn.relu(tf.nn.conv2d(x, weights[: x.shape[1]], 1, "SAME") + 0.1)

    def depthwise(channels):
        weights = filters(3, 3, channels, 1)
        return lambda x: tf.nn.relu(tf.nn.depthwise_conv2d(x, weights, [1, 1, 1, 1], "SAME"))

    def residual(channels):
        weights = filters(3, 3, channels, channels)
        return lambda x: tf.nn.relu(tf.nn.conv2d(x, weights, 1, "SAME") + x)

    def pool(x):
        return tf.nn.max_pool2d(x, 3, 2, "SAME")

    def image(shape, *steps):
        head = functools.cache(lambda channels: layers(channels, 4))

        def apply(x):
            for step in steps:
                x = step(x)
            return head(x.shape[-1])(tf.reduce_mean(x, [1, 2]))

        return apply, shape, 4

    return {
        "1280-wide layers": (layers(256, 1280, 1280, 8), [256], 8),
        "2048-wide layers": (layers(256, 2048, 2048, 2048, 8), [256], 8),
        "20000 inputs": (layers(20_000, 16, 4), [20_000], 4),
        "5000 choices": (layers(16, 32, 5000), [16], 5000),
        "attention over 4": attention(4, 16),
        "attention over 8": attention(8, 16),
        "attention over 32": attention(32, 64),
        "8 entities": entities(8, 16),
        "16 entities": entities(16, 16),
        "64 entities": entities(64, 16),
        "a board of 9 by 9": image([9, 9, 8], convolution(8, 32), *[residual(32)] * 3),
        "pooling": image([32, 32, 3], convolution(3, 16), pool, residual(16), convolution(16, 32), pool),
        "depthwise": image([24, 24, 3], convolution(3, 32), depthwise(32), convolution(32, 64, 1), depthwise(64)),
        "a history of 50": image([1, 50, 20], convolution(20, 32, 5), convolution(32, 16, 5)),
    }


def awkward_policies(folder):
    prepare_tensorflow("The benchmark")
    for name, (model, shape, choices) in awkward_models().items():
        path = folder / f"{name}.onnx"
        if not path.exists():
            rlserve.export(model, path, {"observations": [{"shape": shape}], "actions": [{"sizes": choices}]})
        yield path


def speed_up(policies, rows, seconds):
    manifest = file_of(policies[0]).manifest
    obs, mask = random_inputs(manifest, np.random.default_rng(0), rows)
    arguments = (obs, mask if any(action.masked for action in manifest.actions) else None)
    arguments = first_row(arguments) if rows == 1 else arguments
    acts = [(policy.agent(seed=0) if rows == 1 else policy.group(rows, seed=0)).act for policy in policies]
    return race([(lambda _, act=act: act(*arguments), [None]) for act in acts], seconds)[1].ratio


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--seconds", type=float, default=0.3, help="for each cell")
    parser.add_argument("--folder", type=Path, default=Path("build/benchmarks"))
    arguments = parser.parse_args()
    print("| policy | engine |", *(f"batch {rows} |" for rows in BATCHES))
    print("|---|---|" + "---:|" * len(BATCHES))
    for path in arguments.files or [*map(stored, every_kind()), *awkward_policies(arguments.folder)]:
        policies = [rlserve.load(path, engine=engine) for engine in ("auto", "onnxruntime")]
        file = file_of(policies[0])
        work = Compiler(file.content, file.manifest).graph({}, list(file.manifest.outputs)).multiply_adds
        batches = [min(rows, max(64, MOST_WORK // (1 + work))) for rows in BATCHES]
        ratios = [f"{speed_up(policies, rows, arguments.seconds):.2f} |" for rows in batches]
        print(f"| {path.stem} | {policies[0].engine} |", *ratios, flush=True)


if __name__ == "__main__":
    main()
