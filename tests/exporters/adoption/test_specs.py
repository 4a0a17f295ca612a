"""What a spec can say of any ONNX graph, held to the loop that a user would write by hand."""

import numpy as np
import pytest
from scipy import special, stats

import rlserve
from tests.support.originals import graph, weight

OBS = np.array([0.3, -0.2, 0.5], "f")


def linear(nodes, inputs="", outputs="float[N,4] y", **weights):
    """`x` times `w` is `h`, four wide. The nodes go on from there."""
    return graph(f"g (float[N,3] x {inputs}) => ({outputs}) {{ h = MatMul(x, w) {nodes} }}", w=(3, 4), **weights)


def draws(policy, count=4000, **options):
    return policy.group(count, seed=0, **options).act(np.tile(OBS, (count, 1)))


@pytest.mark.parametrize(
    ("inputs", "noise", "keys"),
    [("", "e = RandomNormalLike(h)", {}), (", float[N,4] e", "", {"noise": "e"})],
    ids=["a random op", "a noise input"],
)
def test_a_squashed_and_scaled_draw_becomes_our_own(inputs, noise, keys, adopt):
    stddev = np.array([0.1, 0.5, 1, 2], "f")
    nodes = f"{noise} n = Mul(s, e) d = Add(n, h) t = Tanh(d) m = Mul(t, k) y = Sub(m, k)"
    model = linear(nodes, inputs, s=stddev, k=np.float32(-2))
    policy, _ = adopt(model, {"actions": [{"offset": 1}], **keys})
    (action,), mean, decision = policy.manifest["actions"], OBS @ weight(model, "w"), draws(policy)
    assert (action["distribution"], action["low"], action["high"]) == ("tanh_gaussian", [1] * 4, [5] * 4)
    np.testing.assert_allclose(policy.agent(deterministic=True).act(OBS).action, 3 - 2 * np.tanh(mean), atol=1e-5)
    squashed = (3 - decision.action.astype(float)) / 2
    tame = np.abs(squashed).max(axis=1) < 0.99
    densities = stats.norm(mean, stddev).logpdf(np.arctanh(squashed[tame])) - np.log(2 * (1 - squashed[tame] ** 2))
    np.testing.assert_allclose(decision.log_prob[tame], densities.sum(axis=1), atol=2e-3)
    assert stats.kstest(np.arctanh(squashed[:, 1]), stats.norm(mean[1], 0.5).cdf).pvalue > 1e-3


@pytest.mark.parametrize(
    ("nodes", "output", "action", "temperature"),
    [
        ("y = Multinomial<dtype=7>(h)", "int64[N,1]", {}, 1),
        (
            "u = RandomUniformLike(h) a = Log(u) b = Neg(a) c = Log(b) g = Sub(h, c) y = ArgMax<axis=1>(g)",
            "int64[N,1]",
            {},
            1,
        ),
        ("p = Softmax(h) y = ArgMax<axis=1>(p)", "int64[N,1]", {}, 0),
        ("y = ArgMax<axis=1>(h)", "int64[N,1]", {"greedy": False}, 0),
        ("y = Softmax(h)", "float[N,4]", {"sizes": 4}, 1),
        ("p = Exp(h) s = ReduceL1<axes=[1]>(p) y = Div(p, s)", "float[N,4]", {"sizes": 4, "probabilities": True}, 1),
    ],
    ids=["multinomial", "gumbel", "mode of a softmax", "vouched for", "softmax", "probabilities"],
)
def test_a_choice_gains_probabilities_and_masks(nodes, output, action, temperature, adopt):
    model = linear(nodes, outputs=f"{output} y")
    policy, _ = adopt(model, {"actions": [action]})
    mask = np.array([1, 0, 1, 1], bool)
    probs = policy.agent(temperature=1, extras=["probs__action"]).act(OBS, mask).extras["probs__action"]
    np.testing.assert_allclose(probs, special.softmax(np.where(mask, OBS @ weight(model, "w"), -np.inf)), atol=1e-6)
    assert policy.manifest["defaults"]["temperature"] == temperature


def test_a_greedy_policy_never_takes_what_is_forbidden(adopt):
    """Multiplying by the mask, as this graph does, picks a forbidden 0 over allowed negative values."""
    nodes = "q = Sub(h, k) m = Mul(q, mask) i = ArgMax<axis=1>(m) y = Add(i, one)"
    model = linear(nodes, ", float[N,4] mask", "int64[N,1] y", k=np.float32(50), one=np.int64(1))
    policy, _ = adopt(model, {"actions": [{"mask": "mask"}]})
    order = np.argsort(-OBS @ weight(model, "w"))
    decision = policy.agent().act(OBS, np.arange(4) != order[0])
    assert (decision.action, decision.log_prob) == (order[1] + 1, 0)
    assert (policy.manifest["noise"], policy.manifest["defaults"]) == (0, {})


@pytest.mark.parametrize("format", ["onnx", "savedmodel"])
def test_an_export_can_be_greedy_too(format, tmp_path):
    spec = {"observations": [{"shape": [4]}], "actions": [{"sizes": [2, 2], "greedy": True}]}
    policy = rlserve.load(rlserve.export(lambda x: -x, tmp_path / "policy", spec, format=format))
    assert policy.agent().act([1, 2, 3, 4], [0, 1, 1, 1]).action.tolist() == [1, 0]
    assert policy.manifest["defaults"] == {}


def test_a_beta_and_a_choice_share_one_output(adopt):
    model = linear("p = Softplus(h) y = Add(p, one)", one=np.float32(1))
    actions = [{"name": "gas", "shape": [1], "distribution": "beta", "low": 0, "high": 2}, {"name": "gear", "sizes": 2}]
    gas = draws(adopt(model, {"actions": actions})[0]).action["gas"]
    alpha, beta = 1 + np.logaddexp(0, OBS @ weight(model, "w"))[:2]
    assert stats.kstest(gas[:, 0] / 2, stats.beta(alpha, beta).cdf).pvalue > 1e-3


@pytest.mark.parametrize(("order", "start"), [("oldest_first", "zeros"), ("newest_first", "repeat")])
@pytest.mark.parametrize("layout", ["by_entry", "by_frame"])
@pytest.mark.parametrize("way", ["adopt", "export"])
def test_history_feedback_and_a_normaliser_become_the_policys_own(way, layout, order, start, adopt, tmp_path):
    model = graph("g (float[1,15] x) => (float[1,2] y) { y = MatMul(x, w) }", w=(15, 2))
    w = weight(model, "w")
    spec = {
        "history": {"layout": layout, "order": order, "start": start},
        "observations": [
            {"name": "body", "source": "x", "shape": [3], "history": 3, "mean": [1, 0, -1], "stddev": 2, "clip": 0.8},
            {"name": "last", "source": "x", "shape": [2], "history": 3, "feedback": "action"},
        ],
        "actions": [{"distribution": "deterministic", "clip": 1, "scale": [2, 3], "offset": 1}],
    }
    policy = (
        adopt(model, spec)[0]
        if way == "adopt"
        else rlserve.load(rlserve.export(lambda x: x @ w, tmp_path / "p.onnx", spec))
    )
    agent, rng = policy.agent(), np.random.default_rng(0)
    for _ in range(2):
        frames, last = None, np.zeros(2)
        for obs in rng.standard_normal((5, 3)):
            frame = np.hstack([((obs - [1, 0, -1]) / 2).clip(-0.8, 0.8), last])
            frames = [*(frames or [frame * (start == "repeat")] * 3)[1:], frame]
            stack = np.array(frames if order == "oldest_first" else frames[::-1])
            last = ((stack.ravel() if layout == "by_frame" else np.append(stack[:, :3], stack[:, 3:])) @ w).clip(-1, 1)
            np.testing.assert_allclose(agent.act(obs).action, last * [2, 3] + 1, atol=1e-5)
        agent.reset()


def test_state_may_start_from_other_values_than_zero(adopt):
    model = graph("g (float[2] x, float[2] c) => (float[2] y, float[2] d) { d = Add(c, x) y = Neg(d) }")
    state = [{"name": "total", "source": "c", "next": "d", "initial": [10, 20]}]
    agent = adopt(model, {"state": state, "actions": [{"distribution": "deterministic"}]})[0].agent()
    seen = [agent.act([1, 2]).action.tolist() for _ in range(2)]
    agent.reset()
    assert [*seen, agent.act([1, 2]).action.tolist()] == [[-11, -22], [-12, -24], [-11, -22]]


def test_a_constant_decides_a_branch_and_bytes_stay_bytes(adopt):
    branches = "then_branch = a () => (float[N,F] p) { p = Neg(f) }, "
    branches += "else_branch = b () => (float[N,F] q) { q = RandomNormalLike(f) }"
    model = graph(f"g (uint8[N,F] x, bool test) => (float[N,F] y) {{ f = Cast<to=1>(x) y = If(test) <{branches}> }}")
    spec = {"constants": {"test": 1}, "observations": [{"shape": [2]}], "actions": [{"distribution": "deterministic"}]}
    policy, adoption = adopt(model, spec)
    assert policy.manifest["observations"][0]["dtype"] == "uint8"
    assert policy.agent().act(np.array([3, 255], np.uint8)).action.tolist() == [-3, -255]
    assert adoption.off_gpu == {"cuda": [], "webgpu": []}


def test_one_original_always_gives_the_same_bytes(adopt):
    spec = {"actions": [{"sizes": [2, 2]}]}
    first, second = (adopt(linear("y = Tanh(h)"), spec)[1].path.read_bytes() for _ in range(2))
    assert first == second


MASKINGS = {
    "where": "b = Cast<to=9>(m) s = Where(b, h, never)",
    "added": "f = Cast<to=1>(m) l = Log(f) s = Add(h, l)",
    "multiplied": "f = Cast<to=1>(m) a = Mul(h, f) b = Sub(one, f) c = Mul(b, low) s = Add(a, c)",
    "minimum": "b = Cast<to=9>(m) top = Neg(never) c = Where(b, top, never) s = Min(h, c)",
    "by hand": "f = Cast<to=1>(m) e = Exp(h) a = Mul(e, f) t = ReduceL1<axes=[1]>(a) p = Div(a, t) s = Log(p)",
    "inverted": "b = Cast<to=9>(m) s = Where(b, never, h)",
}
CHOICES = {
    "a draw": ("y = Multinomial<dtype=7>(s)", "int64[N,1] y", {}),
    "gumbel": (
        "u = RandomUniformLike(h) i = Log(u) j = Neg(i) k = Log(j) g = Sub(s, k) y = ArgMax<axis=1>(g)",
        "int64[N,1] y",
        {},
    ),
    "logits": ("y = Identity(s)", "float[N,4] y", {"sizes": 4}),
    "softmax": ("y = Softmax(s)", "float[N,4] y", {"sizes": 4}),
}


@pytest.mark.parametrize(
    ("masking", "choice", "dtype"),
    [
        (x, y, ("bool", "float", "int64", "uint8")[(i + j) % 4])
        for i, x in enumerate(MASKINGS)
        for j, y in enumerate(CHOICES)
    ],
)
def test_a_categorical_is_recovered_however_it_is_masked(masking, choice, dtype, adopt):
    nodes, output, keys = CHOICES[choice]
    numbers = {"never": np.float32(-np.inf), "low": np.float32(-1e8), "one": np.float32(1)}
    model = linear(f"{MASKINGS[masking]} {nodes}", f", {dtype}[N,4] m", output, **numbers)
    agent, mask = adopt(model, {"actions": [{"mask": "m", **keys}]})[0].agent(extras=["probs__action"]), [1, 0, 1, 1]
    expected = special.softmax(np.where(mask, OBS @ weight(model, "w"), -np.inf))
    np.testing.assert_allclose(agent.act(OBS, mask).extras["probs__action"], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("nodes", "keys", "temperature"),
    [
        ("p = Sigmoid(h) y = Bernoulli(p)", {}, 1),
        ("e = Exp(h) f = Add(e, one) p = Div(e, f) u = RandomUniformLike(p) b = Less(u, p) y = Cast<to=1>(b)", {}, 1),
        ("z = Sub(one, one) b = Greater(h, z) y = Cast<to=1>(b)", {}, 0),
        ("y = Identity(h)", {"sizes": [2] * 4, "binary": True}, 1),
        ("y = Sigmoid(h)", {"sizes": [2] * 4, "binary": True, "probabilities": True}, 1),
    ],
    ids=["bernoulli", "uniform", "threshold", "logits", "probabilities"],
)
def test_a_bernoulli_has_one_column_for_each_element(nodes, keys, temperature, adopt):
    model = linear(nodes, one=np.float32(1))
    policy, _ = adopt(model, {"actions": [keys]})
    decision, expected = draws(policy, temperature=1), stats.bernoulli(special.expit(OBS @ weight(model, "w")))
    np.testing.assert_allclose(decision.log_prob, expected.logpmf(decision.action).sum(axis=1), atol=1e-5)
    np.testing.assert_allclose(decision.action.mean(axis=0), expected.mean(), atol=0.04)
    assert policy.manifest["defaults"]["temperature"] == temperature


MEAN = {"distribution": "deterministic"}


@pytest.mark.parametrize(
    ("nodes", "low", "high"),
    [
        ("t = Tanh(h) y = Mul(t, k)", -5, 7),
        ("y = Sigmoid(h)", 1, 3),
        ("y = Max(h, k)", -5, None),
        ("y = Neg(h)", None, None),
    ],
)
def test_the_bounds_that_a_graph_implies_reach_the_manifest(nodes, low, high, adopt):
    policy, _ = adopt(linear(nodes, k=np.float32(-3)), {"actions": [MEAN | {"scale": 2, "offset": 1}]})
    (action,) = policy.manifest["actions"]
    assert [action.get(key, [None] * 4) for key in ("low", "high")] == [[low] * 4, [high] * 4]


@pytest.mark.parametrize("shape", ["T,3", "T,1,3", "N,T,3"])
def test_an_axis_that_varies_need_not_be_the_batch(shape, adopt):
    axis = shape.split(",").index("T")
    model = graph(f"g (float[{shape}] x) => (float y) {{ y = CumSum(x, axis) }}", axis=np.int64(axis))
    policy, _ = adopt(model, {"observations": [{"shape": [5, 3]}], "actions": [MEAN | {"shape": [5, 3]}]})
    obs = np.random.default_rng(0).normal(size=(2, 5, 3))
    np.testing.assert_allclose(policy.group(2).act(obs).action, obs.cumsum(axis=1), atol=1e-5)


def test_a_bool_input_takes_the_constant_false(adopt):
    model = linear("n = Neg(h) y = Where(flip, n, h)", ", bool flip")
    policy, _ = adopt(model, {"constants": {"flip": False}, "actions": [MEAN]})
    np.testing.assert_allclose(policy.agent().act(OBS).action, OBS @ weight(model, "w"), atol=1e-6)


@pytest.mark.parametrize("order", ["oldest_first", "newest_first"])
def test_a_window_that_gains_one_row_a_step_is_state(order, adopt):
    text = "g (float[8] x, float[6,8] window) => (float[1,8] y, float[8] row) { y = MatMul(w, window) row = Neg(x) }"
    model, state = graph(text, w=(1, 6)), [{"name": "past", "source": "window", "next": "row", "initial": 2}]
    agent = adopt(model, {"state": state, "history": {"order": order}, "actions": [MEAN]})[0].agent()
    rows = [np.full(8, 2.0)] * 6
    for obs in np.random.default_rng(0).normal(size=(9, 8)):
        window = np.array(rows[-6:])[:: 1 if order == "oldest_first" else -1]
        np.testing.assert_allclose(agent.act(obs).action, (weight(model, "w") @ window)[0], atol=1e-5)
        rows.append(-obs)


def test_a_decision_transformers_window_has_an_empty_slot(adopt):
    nodes = "both = Concat<axis=2>(states, actions) flat = Flatten(both) y = MatMul(flat, w)"
    model = graph(f"g (float[N,T,3] states, float[N,4,2] actions) => (float[N,2] y) {{ {nodes} }}", w=(20, 2))
    observations = [
        {"name": "state", "source": "states", "shape": [3], "history": 4},
        {"name": "earlier", "source": "actions", "shape": [2], "history": 3, "feedback": "action"},
        {"name": "empty", "source": "actions", "shape": [2], "value": 0},
    ]
    agent = adopt(model, {"observations": observations, "actions": [MEAN]})[0].agent()
    states, actions = [np.zeros(3)] * 3, [np.zeros(2)] * 3
    for obs in np.random.default_rng(0).normal(size=(6, 3)):
        states.append(obs)
        actions.append(np.hstack([states[-4:], [*actions[-3:], np.zeros(2)]]).ravel() @ weight(model, "w"))
        np.testing.assert_allclose(agent.act(obs).action, actions[-1], atol=1e-5)


def test_frames_as_first_channels_are_told_their_layout(adopt):
    model = graph("g (float[N,6,4,5] x) => (float[N,120] y) { f = Flatten(x) y = Abs(f) }")
    spec = {"observations": [{"shape": [3, 4, 5], "history": 2}], "actions": [MEAN]}
    with pytest.raises(rlserve.InputError, match="layout = 'by_frame'"):
        adopt(model, spec)
    agent = adopt(model, spec | {"history": {"layout": "by_frame"}})[0].agent()
    frames = np.random.default_rng(0).random((2, 3, 4, 5), "f")
    np.testing.assert_array_equal([agent.act(frame).action for frame in frames][-1], frames.ravel())
