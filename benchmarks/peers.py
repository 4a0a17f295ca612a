"""The other ways to run a benchmark's network, each on one thread, and the floor under them all.

They need `pip install openvino stable-baselines3 sb3-contrib`.
"""

import sys

import numpy as np

from benchmarks.by_hand import ByHand
from rlserve_runtime.compiler.builder import as_tensor
from rlserve_runtime.compiler.graph import Graph
from rlserve_runtime.compiler.pipeline import Compiler
from rlserve_runtime.compiler.targets.bytecode import Plan, Step, _panels
from rlserve_runtime.engines.native.engine import NativeEngine


class OnOpenVino(ByHand):
    """The hand-written peer with OpenVINO in onnxruntime's place: float32, a fixed batch and its own tensors."""

    def open(self, path, rows):
        sys.modules.setdefault("openvino_telemetry", None)  # OpenVINO then sends nothing.
        import openvino

        core = openvino.Core()
        model = core.read_model(path)
        model.reshape({each.any_name: [rows, *each.partial_shape.get_min_shape()[1:]] for each in model.inputs})
        settings = {"INFERENCE_NUM_THREADS": 1, "PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32"}
        return _Request(core.compile_model(model, "CPU", settings | {"ENABLE_CPU_PINNING": False}))


class _Request:
    def __init__(self, compiled):
        self.request = compiled.create_infer_request()
        self.inputs = {each.any_name: self.request.get_tensor(each).data for each in compiled.inputs}
        self.outputs = {name: self.request.get_tensor(each).data for each in compiled.outputs for name in each.names}
        self.infer = super(type(self.request), self.request).infer  # Without the wrapper that sorts out its arguments.

    def run(self, names, feed):
        for name, value in feed.items():
            self.inputs[name][...] = value
        self.infer({}, share_outputs=True, decode_strings=False)
        return [self.outputs[name] for name in names]


def on_stable_baselines3(case):
    """`predict` of a policy of the same shape, with weights of its own. It gives no log-probability."""
    import torch
    from gymnasium import spaces
    from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
    from stable_baselines3.common.policies import ActorCriticPolicy
    from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

    torch.set_num_threads(1)
    observations = spaces.Box(-np.inf, np.inf, (case.inputs,))
    actions = spaces.Discrete(case.outputs) if case.discrete else spaces.Box(-1, 1, (case.outputs,))
    activation = torch.nn.Tanh if case.discrete else torch.nn.ELU
    if not case.memory:
        layers = {"pi": list(case.hidden), "vf": []}
        return ActorCriticPolicy(observations, actions, lambda _: 0, layers, activation).predict

    class Encoder(BaseFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space, *case.hidden)
            self.layer = torch.nn.Sequential(torch.nn.Linear(case.inputs, *case.hidden), activation())

        def forward(self, obs):
            return self.layer(obs)

    policy = RecurrentActorCriticPolicy(
        observations, actions, lambda _: 0, [], features_extractor_class=Encoder, lstm_hidden_size=case.memory
    )
    state = None

    def predict(obs):
        nonlocal state
        action, state = policy.predict(obs, state)
        return action

    return predict


def dense_layers_alone(path, rows):
    """A call that runs only the plan's dense steps, and how many times it runs them, to hide the call's own cost."""
    compiler, repeats = Compiler(path.read_bytes()), max(1, 64 // rows)
    layers = compiler.graph({}, ["log_prob"]).layers
    plan = Plan(Graph([]))
    room = max(sum(layer.data.shape) for layer in layers)
    source = plan._run(as_tensor(np.ones(room, np.float32)))
    for layer in layers:  # Each reads the one before, and as far beyond it as it must.
        (n, width), weights = layer.data.shape, plan._constant(_panels(layer.data, layer.bias))
        plan.steps.append(Step("dense", width, out := plan._block(room), (source,), n, weights, c=4))
        source = out
    plan.steps[1:] *= repeats
    runner = NativeEngine(compiler).program(plan).runner
    return (lambda _: runner.run((), (), rows)), repeats
