"""Races `engine="auto"` against `engine="onnxruntime"`, to show that the choice never costs speed.

    python -m benchmarks.engines [POLICY.onnx ...]

Without files it takes every kind of policy that rlserve exports, and some shapes that suit the native engine badly.
"""

import argparse
import itertools
from pathlib import Path

import numpy as np

import rlserve
from benchmarks.timing import race
from rlserve_runtime.acting.policy import file_of
from rlserve_runtime.support.extras import prepare_tensorflow
from tests.support.inputs import first_row
from tests.support.policies import every_kind, random_inputs, stored

BATCHES = (1, 2, 4, 9, 64, 4096)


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
    parser.add_argument("--engine", default="auto", help='"native" shows what the choice avoids')
    arguments = parser.parse_args()
    print("| policy | engine |", *(f"batch {rows} |" for rows in BATCHES))
    print("|---|---|" + "---:|" * len(BATCHES))
    for path in arguments.files or [*map(stored, every_kind()), *awkward_policies(arguments.folder)]:
        try:
            policies = [rlserve.load(path, engine=engine) for engine in (arguments.engine, "onnxruntime")]
        except rlserve.DeviceError:
            continue
        ratios = [f"{speed_up(policies, rows, arguments.seconds):.2f} |" for rows in BATCHES]
        print(f"| {path.stem} | {policies[0].engine} |", *ratios, flush=True)


if __name__ == "__main__":
    main()
