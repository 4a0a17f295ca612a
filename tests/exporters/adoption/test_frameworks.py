"""PyTorch modules, files that PyTorch exports here, and SavedModels."""

import importlib.util
import io
import warnings

import numpy as np
import pytest
import tensorflow as tf
import torch
from torch import nn

import rlserve
from tests.support.needs import need

MEAN = {"distribution": "deterministic"}
OBS = np.random.default_rng(0).standard_normal((10, 3, 5)).astype("f")  # Steps, rows, elements.


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def to_onnx(module, example, inputs, outputs, **options):
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(module, example, file, input_names=inputs, output_names=outputs, dynamo=False, **options)
    return file.getvalue()


class Recurrent(nn.Module):
    """Laid out as Isaac Lab's exporter lays it out, with state of shape [layers, batch, size]."""

    def __init__(self, cell, layers):
        super().__init__()
        self.rnn, self.actor = cell(5, 8, layers), nn.Sequential(nn.Linear(8, 8), nn.ELU(), nn.Linear(8, 2))

    def forward(self, obs, h, c=None):
        y, state = self.rnn(obs.unsqueeze(0), h if c is None else (h, c))
        return self.actor(y.squeeze(0)), *([state] if c is None else state)


def assert_follows(policy, module, layers, parts):
    group, state = policy.group(3), [torch.zeros(layers, 3, 8)] * parts
    for obs in OBS:
        expected, *state = module(torch.tensor(obs), *state)
        np.testing.assert_allclose(group.act(obs).action, expected.detach(), atol=1e-5)


@pytest.mark.parametrize(("cell", "layers", "shape"), [(nn.GRU, 1, [8]), (nn.GRU, 2, [2, 8]), (nn.LSTM, 2, [2, 2, 8])])
def test_rsl_rl_recurrent_exports_need_no_spec(cell, layers, shape, adopt):
    module, parts = Recurrent(cell, layers), 2 if cell is nn.LSTM else 1
    example = (torch.zeros(1, 5), *(torch.zeros(layers, 1, 8) for _ in range(parts)))
    names = ["obs", "h_in", "c_in"][: parts + 1], ["actions", "h_out", "c_out"][: parts + 1]
    policy, adoption = adopt(to_onnx(module, example, *names, opset_version=11))
    assert (adoption.family, [each["shape"] for each in policy.manifest["state"]]) == ("Isaac Lab or rsl_rl", [shape])
    assert_follows(policy, module, layers, parts)


def with_dynamo(module, example, path, inputs, outputs, **options):
    """PyTorch's default exporter. It writes opset 20, and the weights in a file of their own."""
    need(importlib.util.find_spec("onnxscript"), "Install onnxscript, which PyTorch's default exporter needs.")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(module, example, path, input_names=inputs, output_names=outputs, dynamo=True, **options)
    return path


@pytest.mark.slow
@pytest.mark.parametrize(("cell", "parts"), [(nn.GRU, 1), (nn.LSTM, 2)])
def test_a_recurrent_export_by_dynamo(cell, parts, adopt, tmp_path):
    module, example = Recurrent(cell, 1).eval(), (torch.zeros(1, 5), *(torch.zeros(1, 1, 8) for _ in range(parts)))
    names = ["obs", "h_in", "c_in"][: parts + 1], ["actions", "h_out", "c_out"][: parts + 1]
    assert_follows(adopt(with_dynamo(module, example, tmp_path / "theirs.onnx", *names))[0], module, 1, parts)


@pytest.mark.slow
def test_an_export_by_dynamo_with_a_free_batch_and_outside_weights(adopt, tmp_path):
    module = nn.Sequential(nn.Linear(5, 300), nn.LayerNorm(300), nn.GELU(), nn.Linear(300, 3), nn.Softmax(-1)).eval()
    path = with_dynamo(module, (torch.zeros(2, 5),), tmp_path / "t.onnx", ["x"], ["y"], dynamic_shapes=({0: "batch"},))
    policy, adoption = adopt(path, {"actions": [{"sizes": 3}]})
    probs = policy.group(3, extras=["probs__action"]).act(OBS[0]).extras["probs__action"]
    np.testing.assert_allclose(probs, module(torch.tensor(OBS[0])).detach(), atol=1e-5)
    assert "Inlined the weights from t.onnx.data." in adoption.changes


def test_a_live_module_with_arguments_and_a_tuple(adopt):
    module = Recurrent(nn.LSTM, 1)
    state = {"name": "memory", "source": ["h", "c"], "next": ["output_1", "output_2"], "shape": [1, 8]}
    policy, _ = adopt(module, {"observations": [{"shape": [5]}], "actions": [MEAN], "state": [state]})
    assert_follows(policy, module, 1, 2)


class Sampling(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(5, 8), nn.LayerNorm(8), nn.GELU(), nn.Dropout(), nn.Linear(8, 5))
        self.log_std = nn.Parameter(torch.tensor([-1.0, 0.5]))

    def forward(self, inputs):
        mean, logits = self.body(inputs["obs"]).split([2, 3], dim=1)
        gear = torch.distributions.Categorical(logits=logits.masked_fill(~inputs["legal"], -1e9)).sample()
        return {"wheel": torch.distributions.Normal(mean, self.log_std.exp()).rsample().tanh(), "gear": gear}


def test_a_module_that_samples_is_cut_and_left_as_it_was(adopt):
    module, stream = Sampling().train(), torch.get_rng_state()
    actions = [{"name": "wheel"}, {"name": "gear", "sizes": 3, "mask": "legal"}]
    policy, adoption = adopt(module, {"observations": [{"shape": [5]}], "actions": actions})
    assert all(part.training for part in module.modules())
    assert torch.equal(stream, torch.get_rng_state())
    assert adoption.off_gpu == {"cuda": [], "webgpu": []}
    extras = policy.group(3, extras=["params__wheel", "probs__gear"]).act(OBS[0]).extras
    raw = module.eval().body(torch.tensor(OBS[0])).detach()
    np.testing.assert_allclose(extras["params__wheel"][:, 0], raw[:, :2], atol=1e-5)
    np.testing.assert_allclose(extras["params__wheel"][0, 1], np.exp([-1, 0.5]), atol=1e-5)
    np.testing.assert_allclose(extras["probs__gear"], raw[:, 2:].softmax(1), atol=1e-5)


def test_a_module_may_give_its_stddev_without_a_batch_axis(adopt):
    class Actor(Sampling):
        def forward(self, obs):
            return {"mean": self.body(obs)[:, :2], "log_std": self.log_std}

    action = {"source": "mean", "distribution": "gaussian", "log_stddev": "log_std"}
    policy, _ = adopt(Actor(), {"observations": [{"shape": [5]}], "actions": [action]})
    stddev = policy.group(3, extras=["params__action"]).act(OBS[0]).extras["params__action"][:, 1]
    np.testing.assert_allclose(stddev, [np.exp([-1, 0.5])] * 3, atol=1e-6)


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("hidden", torch.ones(1, 5))
        self.register_buffer("gain", torch.full((5,), 0.5))

    def forward(self, obs):
        self.hidden[:] = self.gain * self.hidden + obs
        return self.hidden


class Reassigning(Remembering):
    def forward(self, obs):
        self.hidden = self.gain * self.hidden + obs
        return self.hidden


class InPart(Remembering):
    def forward(self, obs):
        result = self.gain * self.hidden + obs
        self.hidden[:, 1:3] = result[:, 1:3]
        return result


@pytest.mark.parametrize(
    "make",
    [Remembering, Reassigning, InPart, lambda: torch.jit.script(Remembering()), lambda: torch.jit.script(InPart())],
    ids=["in place", "reassigned", "in part", "TorchScript", "TorchScript, in part"],
)
def test_a_buffer_that_changes_becomes_state_and_is_put_back(adopt, make):
    module = make()
    policy, _ = adopt(module, {"observations": [{"shape": [5]}], "actions": [MEAN]})
    assert module.hidden.tolist() == [[1] * 5]
    assert [each["name"] for each in policy.manifest["state"]] == ["hidden", "episode_started"]

    agent = policy.agent()
    for _ in range(2):
        module = make()
        for obs in OBS[0]:
            np.testing.assert_allclose(agent.act(obs).action, module(torch.tensor(obs[None]))[0], atol=1e-6)
        agent.reset()


def test_a_buffer_that_changes_only_sometimes_is_refused(adopt):
    class Sometimes(Remembering):
        def forward(self, obs):
            if obs.min() < -0.5:
                self.hidden += 1
            return obs + 0 * self.hidden

    with pytest.raises(rlserve.InvalidModelError, match="changes its buffers hidden in only some calls"):
        adopt(Sometimes(), {"observations": [{"shape": [5]}], "actions": [MEAN]})


def test_a_torchscript_file_is_not_loaded_without_trust(cli, tmp_path, monkeypatch):
    path, spec = tmp_path / "policy.pt", tmp_path / "spec.json"
    torch.jit.script(Remembering()).save(path)
    spec.write_text('{"observations": [{"shape": 5}], "actions": [{"distribution": "deterministic"}]}')
    arguments = ("adopt", path, "-o", tmp_path / "p.onnx")
    with monkeypatch.context() as patch:
        patch.delattr(torch.jit, "load")
        assert "runs its code. If you trust its author, pass --trust" in cli(*arguments, "--spec", spec).err
        assert "does not state its inputs" in cli(*arguments, "--trust").err

    assert cli(*arguments, "--spec", spec, "--trust").status == 0
    assert rlserve.load(tmp_path / "p.onnx").agent().act([1, 2, 3, 4, 5]).action.tolist() == [1.5, 2.5, 3.5, 4.5, 5.5]
    torch.save(Remembering().state_dict(), path)
    assert "cannot rebuild from its weights" in cli(*arguments, "--spec", spec, "--trust").err


@pytest.mark.parametrize(("opset", "axes"), [(11, {"x": {0: "batch"}}), (17, {"x": {0: "batch"}}), (17, None)])
@pytest.mark.parametrize("spec", [None, {"actions": [MEAN]}])
def test_batch_normalisation_in_training_mode_is_refused(opset, axes, spec, adopt):
    module = nn.Sequential(nn.Linear(5, 2), nn.BatchNorm1d(2))
    options = {"training": torch.onnx.TrainingMode.TRAINING, "opset_version": opset, "dynamic_axes": axes}
    with pytest.raises(rlserve.InvalidModelError, match="batch normalisation is in training mode"):
        adopt(to_onnx(module, (torch.tensor(OBS[0]),), ["x"], ["y"], **options), spec)


def test_an_lstm_that_lost_only_its_cell_state_is_refused(adopt):
    class Forgetful(Recurrent):
        def forward(self, obs, h):
            return super().forward(obs, h, torch.zeros_like(h))[:2]

    data = to_onnx(Forgetful(nn.LSTM, 1), (torch.zeros(1, 5), torch.zeros(1, 1, 8)), ["x", "h"], ["y", "next"])
    with pytest.raises(rlserve.InvalidModelError, match="LSTM starts every step from constants"):
        adopt(data, {"actions": [MEAN]})


@pytest.mark.parametrize(
    ("ending", "action"),
    [
        (lambda y: y + 0.3 * torch.randn_like(y), {}),
        (lambda y: torch.multinomial(y.softmax(1), 1), {}),
        (lambda y: y + torch.tensor([0, 0, 0, 0, -1e8]), {"sizes": 5}),
    ],
    ids=["gaussian", "categorical", "forbidden choice"],
)
def test_neither_a_draw_nor_a_huge_logit_hides_a_python_branch(ending, action, adopt):
    class Branching(nn.Module):
        def forward(self, obs):
            return ending(2 * obs if obs.sum() > 0 else -obs)

    with pytest.raises(rlserve.InvalidModelError, match="Python branches"):
        adopt(Branching(), {"observations": [{"shape": [5]}], "actions": [action]})


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "prepare",
    [
        torch.jit.script,
        lambda module: torch.jit.trace(module, torch.zeros(1, 5)),
        lambda module: module.register_full_backward_hook(lambda *_: None) and module,
    ],
    ids=["scripted", "traced", "hooked"],
)
def test_torchscript_and_hooked_modules(prepare, adopt):
    module = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.ELU(), nn.Linear(8, 2)).eval()
    policy, _ = adopt(prepare(module), {"observations": [{"shape": [5]}], "actions": [MEAN]})
    np.testing.assert_allclose(policy.group(3).act(OBS[0]).action, module(torch.tensor(OBS[0])).detach(), atol=1e-5)


def test_dropout_left_on_is_named(adopt):
    module = nn.Sequential(nn.Linear(5, 2), nn.Dropout())
    data = to_onnx(module, (torch.zeros(1, 5),), ["x"], ["y"], training=torch.onnx.TrainingMode.TRAINING)
    with pytest.raises(rlserve.InvalidModelError, match=r"random numbers \(Dropout\)"):
        adopt(data, {"actions": [MEAN]})


def test_a_python_branch_that_the_trace_missed_is_caught(adopt):
    class Branching(nn.Module):
        def forward(self, obs):
            return obs * 2 if obs.sum() >= 0 else -obs

    with pytest.raises(rlserve.InvalidModelError, match="does not convert faithfully"):
        adopt(Branching(), {"observations": [{"shape": [5]}], "actions": [MEAN]})


@pytest.mark.parametrize(
    ("source", "spec", "message"),
    [
        (nn.Linear(5, 2), None, "needs a spec"),
        (nn.Linear(5, 2), {"actions": [MEAN]}, "must give the shape"),
        (nn.Linear(5, 2), {"observations": [{"shape": [4]}], "actions": [MEAN]}, r"obs: float32 \[1, 4\].* multiplied"),
        (len, None, "Cannot adopt a builtin"),
    ],
)
def test_a_wrong_module_is_named(source, spec, message, adopt):
    with pytest.raises(rlserve.Error, match=message):
        adopt(source, spec)


def saved(folder, step):
    module = tf.Module()
    module.w = tf.Variable(np.arange(10, dtype="f").reshape(5, 2) / 10)
    function = tf.function(lambda x: step(module.w, x), input_signature=[tf.TensorSpec([None, 5], name="x")])
    tf.saved_model.save(module, folder, signatures=function)
    return folder


def test_any_saved_model_is_adopted_with_a_spec(adopt, tmp_path):
    folder = saved(tmp_path / "saved", lambda w, x: {"q": x @ w, "value": tf.reduce_sum(x, axis=1)})
    with pytest.raises(rlserve.InputError, match='source = "q"'):
        adopt(folder)
    policy, _ = adopt(folder, {"actions": [{"source": "q", "sizes": 2}], "extras": ["value"]})
    extras = policy.group(3, extras=["params__action", "value"]).act(OBS[0]).extras
    np.testing.assert_allclose(extras["params__action"], OBS[0] @ np.arange(10).reshape(5, 2) / 10, atol=1e-5)
    np.testing.assert_allclose(extras["value"], OBS[0].sum(axis=1), atol=1e-5)
    (folder / "variables/variables.index").unlink()
    with pytest.raises(rlserve.InvalidModelError, match="Copy the whole folder"):
        adopt(folder, {"actions": [{"source": "q", "sizes": 2}]})


def test_a_saved_model_that_writes_files_is_not_run(adopt, tmp_path):
    def step(w, x):
        tf.io.write_file(str(tmp_path / "written"), "text")
        return {"q": x @ w}

    with pytest.raises(rlserve.InvalidModelError, match="reach outside the graph: WriteFile"):
        adopt(saved(tmp_path / "saved", step), {"actions": [{"sizes": 2}]})
    assert not (tmp_path / "written").exists()


def test_a_recurrent_continuous_policy_in_tf_agents_layout(adopt, tmp_path):
    def step(*, observation, step_type, reward, discount, state):
        state = tf.where(step_type[:, None] == 0, 0.0, state) + observation[:, :2]
        return {"action": 2 * tf.tanh(state), "state/0": state}

    kinds = {"observation": [None, 5], "step_type": [None], "reward": [None], "discount": [None], "state": [None, 2]}
    specs = {
        key: tf.TensorSpec(
            shape, tf.int32 if key == "step_type" else tf.float32, "1/0" if key == "state" else f"0/{key}"
        )
        for key, shape in kinds.items()
    }
    first = tf.function(lambda: {"0": tf.zeros([1, 2])}).get_concrete_function()
    signatures = {"action": tf.function(step).get_concrete_function(**specs), "get_initial_state": first}
    tf.saved_model.save(tf.Module(), tmp_path / "saved", signatures=signatures)
    policy, adoption = adopt(tmp_path / "saved")
    group = policy.group(3)
    assert adoption.family == "TF-Agents"
    np.testing.assert_allclose([group.act(obs).action for obs in OBS], 2 * np.tanh(OBS[..., :2].cumsum(0)), atol=1e-5)


def test_a_stock_transformer_layer_is_adopted(adopt):
    torch.manual_seed(0)
    model, obs = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), torch.randn(3, 4, 8)
    policy, _ = adopt(model, {"observations": [{"shape": [4, 8]}], "actions": [{"distribution": "deterministic"}]})
    np.testing.assert_allclose(policy.group(3).act(obs.numpy()).action, model(obs).detach(), atol=1e-5)
    assert torch.backends.mha.get_fastpath_enabled()
