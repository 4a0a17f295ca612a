"""The networks that the runtime is timed on, as policy files and as bare ONNX networks."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

import rlserve
from rlserve_runtime.support.extras import prepare_tensorflow

LOG_STDDEV = np.linspace(-1.0, -0.5, 12, dtype=np.float32)


@dataclass(frozen=True)
class Case:
    name: str
    inputs: int
    hidden: tuple[int, ...]
    memory: int
    outputs: int
    discrete: bool
    cell: str = "lstm"

    def policy(self, folder):
        return Path(folder, f"{self.name}.onnx")

    def bare(self, folder):
        return Path(folder, f"{self.name}.bare.onnx")


CASES = [
    Case("8-64-64-4", 8, (64, 64), 0, 4, discrete=True),
    Case("48-512-256-128-12", 48, (512, 256, 128), 0, 12, discrete=False),
    Case("48-256-LSTM128-12", 48, (256,), 128, 12, discrete=False),
]
GRU = Case("48-256-GRU128-12", 48, (256,), 128, 12, discrete=False, cell="gru")


def build(case, folder):
    """Writes the network twice: through `rlserve.export`, and through tf2onnx alone."""
    prepare_tensorflow("The benchmark")
    import tensorflow as tf
    import tf2onnx

    rng = np.random.default_rng(0)
    weights = {}

    def dense(name, x, units):
        if name not in weights:
            kernel = rng.normal(0, x.shape[1] ** -0.5, (x.shape[1], units))
            weights[name] = kernel.astype(np.float32), rng.normal(0, 0.1, units).astype(np.float32)
        return x @ weights[name][0] + weights[name][1]

    def step(inputs):
        x, outputs = inputs["obs"], {}
        for index, units in enumerate(case.hidden):
            x = (tf.tanh if case.discrete else tf.nn.elu)(dense(index, x, units))
        if case.cell == "gru":
            (r, z, n), (hr, hz, hn) = (
                tf.split(dense(k, y, 3 * case.memory), 3, 1) for k, y in (("x", x), ("h", inputs["h"]))
            )
            new = tf.tanh(n + tf.sigmoid(r + hr) * hn)
            outputs["next_h"] = x = new + tf.sigmoid(z + hz) * (inputs["h"] - new)
        elif case.memory:
            i, f, g, o = tf.split(dense("lstm", tf.concat([x, inputs["h"]], 1), 4 * case.memory), 4, 1)
            outputs["next_c"] = tf.sigmoid(f) * inputs["c"] + tf.sigmoid(i) * tf.tanh(g)
            outputs["next_h"] = x = tf.sigmoid(o) * tf.tanh(outputs["next_c"])
        return outputs | {"out": dense("out", x, case.outputs)}

    states = ["h"] if case.cell == "gru" else ["h", "c"] if case.memory else []
    gaussian = {"distribution": "gaussian", "log_stddev": LOG_STDDEV, "low": -1, "high": 1}
    spec = {
        "observations": [{"source": "obs", "shape": [case.inputs]}],
        "actions": [{"source": "out", **({"sizes": [case.outputs]} if case.discrete else gaussian)}],
        "state": [{"name": s, "source": s, "next": f"next_{s}", "shape": [case.memory]} for s in states],
    }
    rlserve.export(step, case.policy(folder), spec)

    widths = {"obs": case.inputs} | dict.fromkeys(states, case.memory)
    signature = [{name: tf.TensorSpec([None, width], name=name) for name, width in widths.items()}]
    function = tf.function(step, autograph=False)
    tf2onnx.convert.from_function(function, signature, opset=18, output_path=str(case.bare(folder)))
