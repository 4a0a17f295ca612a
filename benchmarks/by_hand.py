"""What a careful user writes without rlserve: the network in onnxruntime, and sampling in numpy.

It checks no input, has no masks or sampling settings, and cannot replay an agent alone.
"""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnxruntime as ort


class ByHand:
    def __init__(self, path, rows, *, lstm=0, log_stddev=None):
        self.session = self.open(path, rows)
        self.rng = np.random.default_rng(0)
        self.rows = np.arange(rows)
        self.h = self.c = np.zeros((rows, lstm), np.float32) if lstm else None
        self.stddev = None if log_stddev is None else np.exp(log_stddev)
        if log_stddev is not None:
            self.peak = np.float32(-log_stddev.sum() - 0.5 * len(log_stddev) * np.log(2 * np.pi))

    def open(self, path, rows):
        options = ort.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.log_severity_level = 3  # A warning in each call would slow it down.
        return ort.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])

    def act(self, obs):
        if self.h is None:
            (out,) = self.session.run(["out"], {"obs": obs})
        else:
            feed = {"obs": obs, "h": self.h, "c": self.c}
            out, self.h, self.c = self.session.run(["out", "next_h", "next_c"], feed)
        if self.stddev is None:
            shifted = out - out.max(axis=1, keepdims=True)
            cumulative = np.exp(shifted).cumsum(axis=1)
            total = cumulative[:, -1]
            threshold = self.rng.random(len(out), np.float32) * total
            action = (cumulative > threshold[:, None]).argmax(axis=1)
            return action, shifted[self.rows, action] - np.log(total)
        z = self.rng.standard_normal(out.shape, np.float32)
        return (out + self.stddev * z).clip(-1, 1), self.peak - 0.5 * (z * z).sum(axis=1)
