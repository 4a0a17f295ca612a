"""Checkpoints, against what their own trainers computed from them. `checkpoints/make.py` wrote both."""

import base64
import io
import json
import pickle
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from torch import nn

import rlserve
from rlserve_exporters.adoption.checkpoints import pickles, tensors
from rlserve_exporters.adoption.checkpoints.network import ACTIVATIONS
from rlserve_exporters.adoption.checkpoints.vec_normalize import find_vec_normalize
from tests.support.cli import python

STORED = Path(__file__).with_name("checkpoints")
MEAN = {"actions": [{"distribution": "deterministic"}]}
HALVES = {"actions": [{"source": "actions", "distribution": "gaussian", "log_stddev": "actions"}]}
CASES = {
    "rsl_rl_2.pt": ("elu", None),
    "rsl_rl_mlp.pt": ("elu", None),
    "rsl_rl_lstm.pt": ("elu", None),
    "rsl_rl_gru.pt": ("elu", None),
    "rsl_rl_squashed.pt": ("elu", None),
    "rsl_rl_state_dependent.pt": ("elu", HALVES),
    "rl_games_continuous.pt": ("elu,none", None),
    "rl_games_multi_discrete.pt": ("elu", None),
    "skrl.pt": ("elu,none", None),
    "mlp.safetensors": ("silu,tanh", MEAN),
    "sb3_1_ppo.zip": (None, None),
    "sb3_1_sac.zip": (None, None),
    "sb3_1_dqn.zip": (None, None),
}


def saved(value, **options):
    torch.save(value, file := io.BytesIO(), **options)
    return file.getvalue()


def zipped(**members):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return file.getvalue()


@pytest.mark.parametrize("name", CASES)
def test_a_checkpoint_acts_as_its_trainer_does(name, adopt, record_property):
    activation, spec = CASES[name]
    policy, _ = adopt(STORED / name, spec, activation=activation)
    theirs = json.loads((STORED / name).with_suffix(".json").read_text())
    agent = policy.agent(deterministic=True, extras=["params__action"])
    decisions = [agent.act(obs) for obs in theirs["obs"]]
    record_property(
        "worst", worst := float(np.abs(np.subtract([x.action for x in decisions], theirs["actions"])).max())
    )
    assert worst <= 1e-5
    if "stddev" in theirs:
        np.testing.assert_allclose(decisions[-1].extras["params__action"][1], theirs["stddev"], rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "activation", "message"),
    [
        ("rsl_rl_mlp.pt", None, "does not state the activation after its hidden layers. .* --activation elu"),
        ("skrl.pt", "elu", "and after its last. .* --activation elu,none"),
        ("rsl_rl_mlp.pt", "reul", "no activation named 'reul'.*relu"),
        ("sb3_1_dqn.zip", "elu", "states its own"),
        ("mlp.safetensors", "silu,tanh", "does not say what its output means"),
    ],
)
def test_what_a_checkpoint_does_not_state_is_asked_for(name, activation, message, adopt):
    with pytest.raises(rlserve.InputError, match=message):
        adopt(STORED / name, activation=activation)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation_is_pytorchs(activation, adopt):
    layers = {name.lower(): getattr(nn, name) for name in dir(nn)} | {"none": nn.Identity}
    torch.manual_seed(0)
    model, obs = (
        nn.Sequential(nn.Linear(3, 8), layers[activation.replace("_", "")](), nn.Linear(8, 2)),
        torch.randn(9, 3),
    )
    policy, _ = adopt(saved({"state_dict": model.state_dict(), "epoch": 3}), MEAN, activation=f"{activation},none")
    np.testing.assert_allclose(policy.group(9).act(3 * obs.numpy()).action, model(3 * obs).detach(), atol=1e-5)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.Linear(4, 2)).state_dict(), "no place for .*1.weight"),
        (nn.ModuleDict({"b": nn.Linear(4, 4), "a": nn.Linear(4, 4)}).state_dict(), "fit in several orders"),
        (nn.ModuleDict({"mean": nn.Linear(4, 2), "spread": nn.Linear(4, 2)}).state_dict(), "do not form one chain"),
        (nn.Linear(3, 2), "a whole 'Linear' module"),
        ([1, 2], "no dict of tensors"),
    ],
)
def test_a_network_that_its_weights_do_not_settle_is_refused(model, message, adopt):
    with pytest.raises(rlserve.Error, match=message):
        adopt(saved(model), MEAN, activation="relu,none")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (zipped(**{"w.npy": b""}), "an archive of numpy arrays"),
        (zipped(**{"config.json": b"", "model.weights.h5": b""}), "a Keras model. Pass it to `rlserve export`"),
        (zipped(data=b"", parameters=b"", parameter_list=b""), "first Stable Baselines"),
        (zipped(notes=b""), "a zip archive, but not a checkpoint"),
        (pickle.dumps({}), "a pickle, and not one of PyTorch's"),
        (b"\x93NUMPY\x01\x00", "one numpy array"),
        (b"\x89HDF\r\n\x1a\n", "an HDF5 file"),
        ((STORED / "skrl.pt").read_bytes()[:-200], "truncated or damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_any_other_file_is_refused_as_what_it_is(data, message, adopt):
    with pytest.raises(rlserve.Error, match=message):
        adopt(data)


class WritesAFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_checkpoints_pickle_is_not_run(is_zip, adopt, tmp_path):
    mark, layer = tmp_path / "mark", nn.Linear(3, 2)
    data = saved({"net": layer.state_dict(), "infos": WritesAFile(mark)}, _use_new_zipfile_serialization=is_zip)
    action = adopt(data, MEAN, activation="none,none")[0].agent().act([0, 0, 0]).action
    assert (action.tolist(), mark.exists()) == (layer.bias.tolist(), False)
    torch.load(io.BytesIO(data), weights_only=False)["infos"].close()
    assert mark.exists()


@pytest.mark.parametrize("key", ["policy_class", "policy_kwargs", "observation_space", "lr_schedule", "VecNormalize"])
def test_no_pickle_of_a_stable_baselines_model_is_run(key, cli, tmp_path):
    mark, source = tmp_path / "mark", zipfile.ZipFile(STORED / "sb3_1_dqn.zip")
    data, payload = json.loads(source.read("data")), pickle.dumps(WritesAFile(mark))
    data[key] = {":serialized:": base64.b64encode(payload).decode()}
    (tmp_path / "model.zip").write_bytes(zipped(data=json.dumps(data), **{"policy.pth": source.read("policy.pth")}))
    if key == "VecNormalize":
        (tmp_path / "vecnormalize.pkl").write_bytes(payload)
    status = cli("adopt", tmp_path / "model.zip", "-o", tmp_path / "p.onnx").status
    assert (status == 0, mark.exists()) == (key == "lr_schedule", False)


@pytest.mark.parametrize(
    ("model", "own", "other"),
    [
        ("run/model.zip", "run/vec_normalize.pkl", "run/replay_buffer.pkl"),
        ("Ant-v5_1/Ant-v5.zip", "Ant-v5_1/Ant-v5/vecnormalize.pkl", "Ant-v5_2/Ant-v5/vecnormalize.pkl"),
        ("Ant-v5_1/best_model.zip", "Ant-v5_1/Ant-v5/vecnormalize.pkl", "Ant-v5_2/Ant-v5/vecnormalize.pkl"),
        ("run/rl_200_steps.zip", "run/rl_vecnormalize_200_steps.pkl", "run/rl_vecnormalize_100_steps.pkl"),
    ],
)
def test_the_normaliser_is_found_where_it_is_usually_saved(model, own, other, tmp_path):
    for path in (tmp_path / own, tmp_path / other):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    assert find_vec_normalize(tmp_path / model) == tmp_path / own


def test_two_normalisers_are_not_chosen_between(cli, tmp_path):
    shutil.copy(STORED / "sb3_1_dqn.zip", tmp_path)
    for name in ("vecnormalize.pkl", "vecnormalize_old.pkl"):
        shutil.copy(STORED / "sb3_1_dqn/vecnormalize.pkl", tmp_path / name)
    command = ("adopt", tmp_path, "-o", tmp_path / "p.onnx")
    assert "Pass the one that it was trained with as --vec-normalize" in cli(*command).err
    assert "vecnormalize_old.pkl into the graph" in cli(*command, "--vec-normalize", tmp_path / name).out


def test_a_specs_own_normaliser_takes_the_place_of_the_file(adopt):
    _, adoption = adopt(STORED / "sb3_1_dqn.zip", {"observations": [{"mean": 3, "stddev": 2}]})
    assert "vecnormalize.pkl" not in " ".join(adoption.changes)


def test_a_checkpoint_needs_no_framework(tmp_path):
    code = "import rlserve, sys; rlserve.adopt(*sys.argv[1:]); print(*sys.modules)"
    loaded = python(code, STORED / "sb3_1_ppo.zip", tmp_path / "p.onnx").split()
    assert {"torch", "stable_baselines3", "gymnasium", "cloudpickle"}.isdisjoint(loaded)


QUICK = settings(max_examples=60, deadline=None, derandomize=True)
NUMBERS = arrays.arrays(
    st.sampled_from(["f4", "f8", "f2", "i8", "u1", "?"]), arrays.array_shapes(min_dims=0, min_side=0)
)
PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text(), inner),
    max_leaves=10,
)


@QUICK
@given(PLAIN, NUMBERS, st.integers(2, 5))
def test_plain_data_and_arrays_come_back_from_a_pickle(value, array, protocol):
    data = pickle.dumps([value, value, array.T], protocol)
    first, second, record = pickles.read_pickle(io.BytesIO(data), "it")
    assert first == second == value
    if array.size:
        np.testing.assert_array_equal(pickles.array_of(record), array.T, strict=True)


@QUICK
@given(NUMBERS, st.booleans())
def test_tensors_are_those_that_pytorch_loads(array, is_zip):
    whole = torch.from_numpy(array)
    views = {"whole": whole, "turned": whole.transpose(0, -1), "part": whole.flatten()[1::2]}
    data = saved({"views": views}, _use_new_zipfile_serialization=is_zip)
    ours = tensors.read_torch(data, "it")
    for key, theirs in torch.load(io.BytesIO(data), weights_only=True)["views"].items():
        np.testing.assert_array_equal(ours[f"views.{key}"], theirs.numpy(), strict=True)
