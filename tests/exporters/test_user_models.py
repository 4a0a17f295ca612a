"""Users' own models, compared with calling them directly."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import rlserve

RNG = np.random.default_rng(0)
DISCRETE = {"observations": [{"shape": 3}], "actions": [{"sizes": 3}]}

formats = pytest.mark.parametrize("format", ["onnx", "savedmodel"])


def randomised(model):
    rng = np.random.default_rng(0)
    model.set_weights(
        [rng.uniform(0.1, 0.5, w.shape) * rng.choice([1, 1 - 2 * (w.ndim > 1)], w.shape) for w in model.get_weights()]
    )
    return model


def load(tmp_path, model, spec, **options):
    return rlserve.load(rlserve.export(model, tmp_path / "policy", spec, **options))


@formats
def test_a_sequential_model_with_training_only_layers(tmp_path, format):
    layers = keras.layers
    stack = [layers.Conv2D(3, 3), layers.BatchNormalization(), layers.Flatten(), layers.Dense(8, "gelu")]
    model = randomised(keras.Sequential([keras.Input((5, 5, 2)), *stack, layers.Dropout(0.5), layers.Dense(4)]))
    spec = {"observations": [{"dtype": "uint8", "stddev": 255}], "actions": [{"sizes": 4}]}
    images = RNG.integers(256, size=(6, 5, 5, 2), dtype=np.uint8)

    decision = load(tmp_path, model, spec, format=format).group(6, extras="params__action").act(images)

    np.testing.assert_allclose(decision.extras["params__action"], model(images / 255), atol=1e-5)


@formats
@pytest.mark.parametrize("kind", ["lstm_cell", "gru_layer"])
def test_a_recurrent_keras_model_follows_its_own_steps(tmp_path, format, kind):
    names = ["h", "c"] if kind == "lstm_cell" else ["h"]
    inputs = {name: keras.Input((6,), name=name) for name in names} | {"x": keras.Input((3,), name="x")}
    states = [inputs[name] for name in names]
    if kind == "lstm_cell":
        y, states = keras.layers.LSTMCell(6)(inputs["x"], states)
    else:
        y, *states = keras.layers.GRU(6, return_state=True)(keras.layers.Reshape((1, 3))(inputs["x"]), states)
    outputs = {f"new_{name}": state for name, state in zip(names, states, strict=True)}
    model = randomised(
        keras.Model(inputs, outputs | {"mean": keras.layers.Dense(2)(y), "value": keras.layers.Dense(1)(y)})
    )
    spec = {
        "actions": [{"distribution": "gaussian", "log_stddev": -1}],
        "state": [{"name": name, "source": name, "next": f"new_{name}"} for name in names],
        "extras": "value",
    }
    agent = load(tmp_path, model, spec, format=format).agent(deterministic=True, extras="value")

    state = dict.fromkeys(names, np.zeros((1, 6), np.float32))
    for x in RNG.normal(size=(30, 1, 3)).astype(np.float32):
        expected, decision = model({"x": x, **state}), agent.act(x[0])
        state = {name: np.asarray(expected[f"new_{name}"]) for name in names}
        np.testing.assert_allclose(decision.action, expected["mean"][0], atol=1e-5)
        np.testing.assert_allclose(decision.extras["value"], expected["value"][0, 0], atol=1e-5)
    if format == "onnx":
        assert rlserve.export(model, tmp_path / "again", spec).read_bytes() == (tmp_path / "policy").read_bytes()


class Robot(tf.Module):
    def __init__(self):
        self.kernel = tf.Variable(RNG.normal(0, 0.5, (8, 2)), dtype=tf.float32)
        self.gain = tf.constant([1.5, 0.5])  # A captured tensor, which tf2onnx would leave as an input.
        self.log_std = tf.Variable([-1.0, -2.0])

    def __call__(self, inputs):
        return {"actions": inputs["obs"] @ self.kernel * self.gain + inputs["bias"][:, None], "log_std": self.log_std}


@formats
def test_a_spec_moves_the_robots_bookkeeping_into_the_file(tmp_path, format):
    (tmp_path / "spec.toml").write_text("""
        constants = { bias = 0.25 }
        [[observations]]
        name = "proprio"
        source = "obs"
        shape = [2]
        mean = [1, -1]
        stddev = 2
        clip = 0.9
        history = 3
        [[observations]]
        name = "last_action"
        source = "obs"
        feedback = "joints"
        [[actions]]
        name = "joints"
        kind = "Continuous"
        source = "actions"
        shape = 2
        distribution = "gaussian"
        log_stddev = "log_std"
        clip = 1
        scale = 0.5
        offset = [0.1, 0.2]
        low = -inf
        high = 0.6
    """)
    robot = Robot()
    policy = load(tmp_path, robot, tmp_path / "spec.toml", format=format)
    agent = policy.agent(deterministic=True, extras="params__joints")

    frames, last = [np.zeros(2)] * 3, np.zeros(2)
    for proprio in RNG.normal(size=(20, 2)):
        frames = [*frames[1:], np.clip((proprio - [1, -1]) / 2, -0.9, 0.9)]
        last = np.clip(np.concatenate([*frames, last]) @ robot.kernel.numpy() * [1.5, 0.5] + 0.25, -1, 1)
        decision = agent.act(proprio)
        np.testing.assert_allclose(decision.action, np.minimum(last * 0.5 + [0.1, 0.2], 0.6), atol=1e-5)
    np.testing.assert_allclose(decision.extras["params__joints"][1], np.exp([-1, -2]), rtol=1e-6)
    assert policy.manifest["actions"][0]["low"] == pytest.approx([-0.4, -0.3])


def test_entries_that_share_an_output_take_its_columns_in_order(tmp_path):
    actions = [{"name": "jump", "sizes": 2}, {"name": "steer", "distribution": "deterministic", "shape": 1}]
    policy = load(tmp_path, lambda x: x, {"observations": [{"shape": 3}], "actions": actions})
    assert policy.agent(deterministic=True).act([0, 1, 0.5]).action == {"jump": 1, "steer": [0.5]}


def test_nan_in_a_branch_not_taken_stays_out(tmp_path):
    def model(x):
        return tf.where(tf.where(x > 9, x < 0, x > 0), tf.math.log(x), tf.math.log1p(tf.math.expm1(x)))

    decision = load(tmp_path, model, DISCRETE).agent(extras="params__action").act([-1, 2, 0])
    np.testing.assert_allclose(decision.extras["params__action"], [-1, np.log(2), 0], atol=1e-6)


def counting():
    count = tf.Variable(0.0)
    return lambda x: x + count.assign_add(1.0)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: lambda x: x + tf.random.normal(tf.shape(x)), "draws random numbers"),
        (lambda: lambda x: tf.squeeze(x * 2), "has no fixed shape"),
        (counting, "changes its own variables"),
        (lambda: lambda x: x - tf.reduce_mean(x, axis=0), "rows influence one another"),
        (lambda: lambda x: tf.math.digamma(x * x + 1), "standard ONNX lacks: Digamma"),
        (lambda: lambda x: tf.math.log(x), "NaN or infinity in"),
        (lambda: lambda x: x @ np.ones((5, 3), np.float32), "failed on the inputs that the spec describes"),
    ],
)
def test_a_model_that_cannot_be_shipped_faithfully_is_refused(tmp_path, model, message):
    with pytest.raises(rlserve.InvalidModelError, match=message):
        rlserve.export(model(), tmp_path / "p.onnx", DISCRETE)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"actions": []}, "no actions"),
        ({"actions": [{"kind": "continuous"}]}, "must say what action 'action' is"),
        ({"actions": [{"kind": "discrete"}]}, "must give its sizes"),
        ({"actions": [{"sizes": 4}]}, "has 3 columns, but the spec's actions take 4"),
        ({"actions": [{"sizes": 3, "source": "logit"}]}, "no output named 'logit'. Its outputs are: 'logits'"),
        ({"actions": [{"sizes": 3, "scale": 2}]}, "cannot have scale"),
        ({"actions": [{"distribution": "gausian"}]}, "Did you mean 'gaussian'"),
        ({"actions": [{"distribution": "beta", "stddev": 1}]}, "cannot also have stddev"),
        ({"actions": [{"distribution": "deterministic", "scale": [1, 2]}]}, "scale has 2 values"),
        ({"actions": [{"distribution": "deterministic", "low": 1, "high": 0}]}, "low is 1.0, which is above high"),
        ({"observations": [{}]}, "must give the shape of observation 'obs'"),
        ({"observations": [{"shpe": 3}]}, "Did you mean 'shape'"),
        ({"observations": [{"shape": 3, "feedback": "acton"}]}, "Did you mean 'action'"),
        ({"extras": ["log_prob"]}, "cannot be named 'log_prob'"),
        ({"extras": ["value"]}, "no output named 'value'"),
    ],
)
def test_a_wrong_spec_names_the_key_and_the_fix(tmp_path, change, message):
    with pytest.raises(rlserve.InputError, match=message):
        rlserve.export(lambda x: {"logits": x * 2}, tmp_path / "p.onnx", DISCRETE | change)


def test_a_model_that_ends_in_a_softmax_is_refused_until_the_spec_says_so(tmp_path):
    with pytest.raises(rlserve.InvalidModelError, match="probabilities = true"):
        load(tmp_path, tf.nn.softmax, DISCRETE)
    policy = load(tmp_path, tf.nn.softmax, DISCRETE | {"actions": [{"sizes": 3, "probabilities": True}]})
    probs = policy.agent(extras="probs__action").act(np.log([1, 6, 3])).extras["probs__action"]
    np.testing.assert_allclose(probs, [0.1, 0.6, 0.3], atol=1e-6)


def test_the_id_follows_edges_attributes_and_outputs_but_not_the_trace(tmp_path):
    def policy_id(slope=0.1, order=1, source="a"):
        @tf.function(autograph=False)
        def model(x):
            return {"a": tf.subtract(*[x, tf.nn.leaky_relu(x, slope)][::order]), "b": x * x}

        return load(tmp_path, model, DISCRETE | {"actions": [{"sizes": 3, "source": source}]}).manifest["id"]

    assert len({policy_id(), policy_id(), policy_id(slope=0.3), policy_id(order=-1), policy_id(source="b")}) == 4


@pytest.mark.parametrize(
    ("keys", "low", "high"),
    [
        (
            {"distribution": "deterministic", "clip": 1, "scale": [0.5, -2, 1], "high": 1.5},
            [-0.5, -2, -1],
            [0.5, 1.5, 1],
        ),
        ({"distribution": "tanh_gaussian", "stddev": 1, "offset": 1}, [0] * 3, [2] * 3),
        ({"distribution": "tanh_gaussian", "stddev": 1, "low": -0.1, "high": 0.3}, [-0.1] * 3, [0.3] * 3),
    ],
)
def test_the_manifest_has_the_range_that_an_action_can_reach(tmp_path, keys, low, high):
    policy = load(tmp_path, lambda x: x, DISCRETE | {"actions": [keys]})
    assert (policy.manifest["actions"][0]["low"], policy.manifest["actions"][0]["high"]) == (low, high)
    reached = policy.group(2, deterministic=True).act([[-99] * 3, [99] * 3]).action
    np.testing.assert_allclose(np.sort(reached, axis=0), [low, high], atol=1e-6)


def test_a_score_that_rules_a_choice_out_does_not_loosen_verification(tmp_path):
    spec = {"observations": [{"shape": 3}], "actions": [{"sizes": 3}]}
    path = rlserve.export(lambda x: x - np.float32([0, 0, 1e8]), tmp_path / "policy.onnx", spec)
    steps = rlserve.load(path).manifest["reference"]["steps"]
    assert max(each["atol"] for step in steps for each in step["outputs"].values()) < 1e-3


def sequence_model(kind):
    layers = keras.layers
    if kind == "stateful":
        return [keras.Input(batch_shape=(1, None, 4)), layers.LSTM(5, stateful=True, return_sequences=True)]
    if kind == "stacked":
        return [
            keras.Input((None, 4)),
            layers.GRU(6, return_sequences=True),
            layers.SimpleRNN(3, return_sequences=True),
        ]
    return [keras.Input((None, 4)), layers.LSTM(5, return_sequences=True)]


@pytest.mark.parametrize(
    ("kind", "shape", "format"),
    [("lstm", [1, 4], "onnx"), ("lstm", [4], "savedmodel"), ("stateful", [1, 4], "onnx"), ("stacked", [4], "onnx")],
)
def test_a_layers_own_state_becomes_the_policys(tmp_path, kind, shape, format):
    model = randomised(keras.Sequential([*sequence_model(kind), keras.layers.Dense(2)]))
    spec = {"observations": [{"shape": shape}], "actions": [{"distribution": "deterministic", "shape": 2}]}
    group, episode = load(tmp_path, model, spec, format=format).group(2), RNG.normal(size=(6, 4)).astype(np.float32)
    expected = model(episode[None])[0]
    for _ in range(2):
        actions = [group.act(np.reshape([obs, -obs], (2, *shape))).action[0] for obs in episode]
        np.testing.assert_allclose(actions, expected, atol=1e-5)
        group.reset()


@pytest.mark.parametrize(("declared", "given"), [(None, 3), (1, 1)])
def test_a_layer_that_reads_a_window_has_no_state(tmp_path, declared, given):
    model = randomised(keras.Sequential([keras.Input((declared, 4)), keras.layers.GRU(2)]))
    spec = {"observations": [{"shape": [given, 4]}], "actions": [{"distribution": "deterministic"}]}
    window = RNG.normal(size=(given, 4)).astype(np.float32)
    np.testing.assert_allclose(
        load(tmp_path, model, spec).decide(window, id=0).action, model(window[None])[0], atol=1e-5
    )


@pytest.mark.parametrize(
    "layers",
    [
        lambda: [keras.layers.Conv1D(3, 2, padding="causal"), keras.layers.LSTM(2)],
        lambda: [keras.layers.Bidirectional(keras.layers.GRU(1))],
        lambda: [keras.layers.GRU(2, go_backwards=True)],
    ],
    ids=["convolution", "bidirectional", "backwards"],
)
def test_a_model_that_cannot_take_its_sequence_by_steps_is_refused(tmp_path, layers):
    model = randomised(keras.Sequential([keras.Input((None, 4)), *layers()]))
    spec = {"observations": [{"shape": [1, 4]}], "actions": [{"distribution": "deterministic"}]}
    with pytest.raises(rlserve.InvalidModelError, match="would forget earlier steps"):
        load(tmp_path, model, spec)
