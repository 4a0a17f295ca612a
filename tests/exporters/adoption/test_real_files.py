"""Thirty files that other people exported, each played against itself in its own runtime.

How each original is driven is written out here, and shares nothing with the code that adopts it.
"""

import functools
import hashlib
import tarfile
from dataclasses import dataclass, field

import numpy as np
import onnx
import pytest
from scipy import special, stats

import rlserve
from tests.support import native
from tests.support.originals import SHARED, SPECS, adopted, plain_session, shared

pytestmark = pytest.mark.slow

STEPS, DRAWS, TOLERANCE = 50, 3000, 1e-5


@dataclass(frozen=True)
class Case:
    """What an original's tensors mean. Those named under `inner` are read from inside its graph.

    Attributes:
        state: Their output for each of their inputs that carries state.
        mean, stddev, logits, index: From their outputs. `logits` may be log-probabilities.
        squash: From a Gaussian draw to their action.
        drawn: Their outputs that hold their own continuous and discrete samples.
    """

    obs: tuple = ("obs",)
    state: dict = field(default_factory=dict)
    fixed: dict = field(default_factory=dict)
    inner: tuple = ()
    mask: str | None = None
    rows: int = 1
    mean: object = None
    stddev: object = None
    squash: object = np.asarray
    logits: object = None
    index: object = None
    drawn: tuple = (None, None)


def at(*names, columns=slice(None), then=np.asarray):
    return lambda out: then(np.hstack([out[name].reshape(-1) for name in names])[columns])


def unity(x):
    return np.clip(x, -3, 3) / 3


def brax(scale):
    return at(scale, then=lambda x: np.logaddexp(0, x) + 0.001)


def clamp(x):
    return np.clip(x, -1, 1)


DUMMY, MEMORY = {"state_ins": np.zeros(1, "f")}, {"recurrent_in": "recurrent_out"}
IMAGE, BALL = "visual_observation_0", "/_continuous_distribution/"
ZBOT = tuple(f"{name}.1" for name in ("x_vel", "y_vel", "rot", "t", "dof_pos", "dof_vel", "projected_gravity"))
TIME_STEP = {"0/step_type": np.ones(1, "i"), "0/reward": np.zeros(1, "f"), "0/discount": np.ones(1, "f")}
masked = functools.partial(Case, mask="action_masks")
# fmt: off
CASES = {
    "godot/ballchase_continuous.onnx": Case(fixed=DUMMY, mean=at("output"), squash=clamp),
    "godot/lander_multidiscrete.onnx": Case(fixed=DUMMY, logits=at("output")),
    "godot/multiagent_rllib.onnx": Case(
        fixed=DUMMY, mean=at("output", columns=slice(2)), stddev=at("output", columns=slice(2, 4), then=np.exp),
        squash=clamp),
    "godot/scorethegoal_sac.onnx": Case(
        fixed=DUMMY, inner=("/actor/mu/Gemm_output_0", "/actor/Exp_output_0"),
        mean=at("/actor/mu/Gemm_output_0"), stddev=at("/actor/Exp_output_0"), squash=np.tanh),
    "isaaclab/aliengo_mlp.onnx": Case(mean=at("actions")),
    "isaaclab/b2w_lstm.onnx": Case(state={"h_in": "h_out", "c_in": "c_out"}, mean=at("actions")),
    "jax2onnx/wolfgang_walk.onnx": Case(
        obs=("in_0",), inner=("split_out_0", "split_out_1"),
        mean=at("split_out_0"), stddev=brax("split_out_1"), squash=np.tanh),
    "kinfer/kbot_sine_motion.kinfer": Case(
        obs=("joint_angles", "joint_angular_velocities", "command"), state={"carry": "Identity_3:0"},
        mean=at("Identity_2:0")),
    "kinfer/zbot_walking.kinfer": Case(
        obs=ZBOT, state={"buffer.1": "x.3", "prev_actions.1": "actions"}, mean=at("actions_scaled")),
    "mjlab/g1_spinkick.onnx": Case(obs=("obs", "time_step"), mean=at("actions")),
    "mjlab/g1_velocity/policy.onnx": Case(mean=at("actions")),
    "mjlab/humanoid_walk.onnx": Case(mean=at("actions")),
    "mlagents/v2_continuous_visual.onnx": Case(
        obs=("vector_observation", IMAGE, "visual_observation_1"), inner=("82", "84"),
        mean=at("82"), stddev=at("84"), drawn=("continuous_actions", None)),
    "mlagents/v2_discrete_lstm.onnx": masked(obs=(IMAGE,), state=MEMORY, logits=at("action")),
    "mlagents/v2_discrete_visual.onnx": masked(obs=(IMAGE,), logits=at("action")),
    "mlagents/v2_hybrid_dangling.onnx": masked(
        obs=("vector_observation",), inner=("30", "32"), mean=at("30"), stddev=at("32"),
        logits=at("discrete_actions"), drawn=("continuous_actions", None)),
    "mlagents/v2_tf_match3.onnx": Case(obs=("vector_observation:0",), mask="action_masks:0", logits=at("action:0")),
    "mlagents/v3_attention_sorter.onnx": masked(
        obs=("obs_0", "obs_1", "obs_2"), index=at("deterministic_discrete_actions"), drawn=(None, "discrete_actions")),
    "mlagents/v3_continuous_3dball.onnx": Case(
        obs=("obs_0",), inner=(f"{BALL}mu/Gemm_output_0", f"{BALL}Exp_output_0"), squash=unity,
        mean=at(f"{BALL}mu/Gemm_output_0"), stddev=at(f"{BALL}Exp_output_0"), drawn=("continuous_actions", None)),
    "mlagents/v3_discrete_basic.onnx": masked(
        obs=("obs_0",), index=at("deterministic_discrete_actions"), drawn=(None, "discrete_actions")),
    "mlagents/v3_hybrid_lstm.onnx": masked(
        obs=("obs_0",), state=MEMORY, inner=("76", "80", "109", "111"), mean=at("76"), stddev=at("80"), squash=unity,
        logits=at("109", "111"), drawn=("continuous_actions", "discrete_actions")),
    "mlagents/v3_visual_gridworld.onnx": Case(
        obs=("obs_0",), fixed={"action_masks": np.ones((1, 5), "f")}, index=at("discrete_actions")),
    "playground/go1_joystick.onnx": Case(
        inner=("mlp_1/split:0", "mlp_1/split:1"), mean=at("mlp_1/split:0"), stddev=brax("mlp_1/split:1"),
        squash=np.tanh),
    "rllib/overcooked_lstm.onnx": Case(
        state={"state_in_0": "state_out_0", "state_in_1": "state_out_1"}, fixed={"seq_lens": np.ones(1, "f")},
        logits=at("output")),
    "rllib/overcooked_lstm_misnamed.onnx": Case(
        state={"state_ins": "state_outs", "seq_lens": "170"}, rows=4, logits=at("output", columns=slice(7))),
    "rllib/slime_volleyball.onnx": Case(fixed=DUMMY, logits=at("output")),
    "sb3/starship_lander.onnx": Case(obs=("input.1",), logits=at("31")),
    "tensorforce/ppo_cartpole": Case(
        obs=("args_0",), mask="mask", fixed={"deterministic": np.array(True)}, index=at("output_0"),
        drawn=(None, "output_0")),
    "tfagents/cartpole": Case(obs=("0/observation",), fixed=TIME_STEP, index=at("action")),
}
# fmt: on
FAULTY = "isaaclab/lstm_state_lost.onnx"


@functools.cache
def original(name):
    """A function that runs the file, and each input's shape for one row."""
    path, case = shared(name), CASES[name]
    if path.is_dir():
        import tensorflow as tf

        session = tf.compat.v1.Session(graph=tf.Graph())
        with session.graph.as_default():
            signatures = tf.compat.v1.saved_model.load(session, ["serve"], str(path)).signature_def
        signature = signatures["action" if "action" in signatures else "serving_default"]
        outputs = {key: each.name for key, each in signature.outputs.items()}
        shapes = {key: [abs(d.size) for d in each.tensor_shape.dim] for key, each in signature.inputs.items()}
        return lambda feeds: session.run(outputs, {signature.inputs[k].name: v for k, v in feeds.items()}), shapes
    if tarfile.is_tarfile(path):
        with tarfile.open(path) as archive:
            model = onnx.load_from_string(archive.extractfile("step_fn.onnx").read())
    else:
        model = onnx.load(path, format="protobuf")
    made = {name for node in model.graph.node for name in node.output}
    for dangling in [each for each in model.graph.output if each.name not in made]:
        model.graph.output.remove(dangling)
    shapes = {v.name: [d.dim_value or case.rows for d in v.type.tensor_type.shape.dim] for v in model.graph.input}
    return plain_session(model, case.inner), shapes


class Player:
    """Draws observations and masks, and gives them to a policy in its form and to the original in its own."""

    def __init__(self, name, policy, rows):
        self.case, (self.run, self.shapes), self.rows = CASES[name], original(name), rows
        self.manifest, self.rng = policy.manifest, np.random.default_rng(1)
        self.actions = {each["kind"]: each for each in self.manifest["actions"]}
        self.sizes = self.actions.get("discrete", {}).get("sizes")
        self.state = [{key: np.zeros(self.shapes[key], "f") for key in self.case.state} for _ in range(rows)]

    def draw(self):
        self.obs = [self._observation(entry) for entry in self.manifest["observations"]]
        self.mask = None
        if self.case.mask:
            scores = [self.rng.random((self.rows, size)) for size in self.sizes]
            self.mask = np.hstack([(s > 0.3) | (s == s.max(1, keepdims=True)) for s in scores])

    def _observation(self, entry):
        shape = (self.rows, *entry["shape"])
        if entry["name"] == "time_step":
            return self.rng.integers(0, 300, shape).astype("f")
        return self.rng.uniform(*((0, 1) if len(shape) == 4 else (-0.4, 0.4)), shape).astype("f")

    def ours(self, group, repeat=1):
        names = [entry["name"] for entry in self.manifest["observations"]]
        obs = {name: each.repeat(repeat, 0) for name, each in zip(names, self.obs, strict=True)}
        mask = None if self.mask is None else {self.actions["discrete"]["name"]: self.mask.repeat(repeat, 0)}
        decision = group.act(obs if len(obs) > 1 else obs[names[0]], mask=mask)
        actions = decision.action if len(self.actions) > 1 else {"action": decision.action}
        return {kind: actions[a["name"]].reshape(self.rows * repeat, -1) for kind, a in self.actions.items()}, decision

    def feeds(self, row):
        feeds = {key: np.resize(each[row], self.shapes[key]) for key, each in zip(self.case.obs, self.obs, strict=True)}
        if self.case.mask:
            feeds[self.case.mask] = self.mask[[row]].astype(bool if self.case.mask == "mask" else "f")
        return feeds | self.case.fixed | self.state[row]

    def theirs(self):
        outputs = [self.run(self.feeds(row)) for row in range(self.rows)]
        self.state = [{key: out[next] for key, next in self.case.state.items()} for out in outputs]
        return outputs

    def probabilities(self, outputs):
        logits = np.array([self.case.logits(out) for out in outputs], float)
        logits = logits if self.mask is None else np.where(self.mask, logits, -np.inf)
        return [special.softmax(each, axis=1) for each in np.split(logits, np.cumsum(self.sizes)[:-1], axis=1)]


def test_every_file_is_accounted_for():
    root = shared("")
    found = {*root.rglob("*.onnx"), *root.rglob("*.kinfer"), *(each.parent for each in root.rglob("saved_model.pb"))}
    assert {each.relative_to(root).as_posix() for each in found} == {*CASES, FAULTY}
    assert len(found) == 30


@pytest.mark.parametrize("rows", [1, 7])
@pytest.mark.parametrize("name", CASES)
def test_deterministic_actions_match_the_original(name, rows, record_property):
    """On the original's own engine, so that any gap is the adoption's. The native engine has its own test."""
    policy = rlserve.load(adopted(name), engine="onnxruntime")
    player, case, worst = Player(name, policy, rows), CASES[name], 0.0
    group = policy.group(rows, deterministic=True, extras=policy.manifest["extras"])
    sampling = policy.group(rows, temperature=case.logits and 1.0, extras=policy.manifest["extras"])
    for _ in range(STEPS):
        player.draw()
        (ours, decision), outputs, pairs = player.ours(group), player.theirs(), []
        if case.mean:
            parameters = decision.extras[f"params__{player.actions['continuous']['tensor']}"]
            theirs = case.squash(np.array([case.mean(out) for out in outputs]))
            pairs.append((parameters if name.startswith("mjlab") else ours["continuous"], theirs))
        if case.stddev and case.drawn[0]:
            pairs.append((parameters, [[case.mean(out), case.stddev(out)] for out in outputs]))
        if case.index:
            np.testing.assert_array_equal(ours["discrete"], [case.index(out) for out in outputs])
        if case.logits:
            branches = player.probabilities(outputs)
            np.testing.assert_array_equal(ours["discrete"].T, [each.argmax(axis=1) for each in branches])
            probs = player.ours(sampling)[1].extras[f"probs__{player.actions['discrete']['tensor']}"]
            pairs.append((probs, np.hstack(branches)))
        for extra in policy.manifest["extras"]:
            if "__" not in extra:
                pairs.append((decision.extras[extra], [out["34" if extra == "value" else extra][0] for out in outputs]))
        worst = max([worst, *(np.abs(a - np.array(b)).max() for a, b in pairs)])
    record_property("worst", float(worst))
    assert worst <= TOLERANCE


def fits(counts, expected):
    """The p-value of counts against probabilities. Rare choices are pooled, and forbidden ones must not occur."""
    assert not counts[expected == 0].any()
    rare = expected * counts.sum() < 10
    counts, expected = (np.append(each[~rare], each[rare].sum()) for each in (counts, expected * counts.sum()))
    if expected[-1] < 10:  # Still too rare for chi-square, so it joins the likeliest.
        counts[expected.argmax()] += counts[-1]
        expected[expected.argmax()] += expected[-1]
        counts, expected = counts[:-1], expected[:-1]
    return stats.chisquare(counts, expected).pvalue if len(counts) > 1 else 1.0


@pytest.mark.parametrize("name", [n for n, case in CASES.items() if case.stddev or case.logits or any(case.drawn)])
def test_sampled_actions_fit_the_originals_distribution(name, record_property):
    policy, case, values = rlserve.load(adopted(name)), CASES[name], []
    player = Player(name, policy, 1)
    player.draw()
    ours, _ = player.ours(policy.group(DRAWS, seed=1, temperature=1.0), repeat=DRAWS)
    own, feeds = {}, player.feeds(0)
    if any(case.drawn):  # The original's own draws. They are not seeded, so the level below is a strict one.
        own = player.run({k: v.repeat(DRAWS, 0) if v.ndim else ~v for k, v in feeds.items()})
    (out,) = player.theirs()
    if case.drawn[0]:
        values += list(stats.ks_2samp(ours["continuous"], own[case.drawn[0]]).pvalue)
    elif case.stddev:
        normal = np.random.default_rng(2).normal(case.mean(out), case.stddev(out), ours["continuous"].shape)
        values += list(stats.ks_2samp(ours["continuous"].round(4), case.squash(normal).astype("f").round(4)).pvalue)
    for branch, size in enumerate(player.sizes or ()):
        counts = np.bincount(ours["discrete"][:, branch], minlength=size)
        if case.drawn[1]:
            table = np.array([counts, np.bincount(own[case.drawn[1]].reshape(DRAWS, -1)[:, branch], minlength=size)])
            values.append(stats.chi2_contingency(table[:, table.any(axis=0)]).pvalue)
        else:
            values.append(fits(counts, player.probabilities([out])[branch][0]))
    record_property("p", float(min(values)))
    assert min(values) > 1e-6


def test_an_lstm_with_frozen_state_is_refused(tmp_path):
    for spec in (None, {"actions": [{"distribution": "deterministic"}]}):
        with pytest.raises(rlserve.InvalidModelError, match=r"faulty export: its LSTM .* remembers nothing"):
            rlserve.adopt(shared(FAULTY), tmp_path / "p.onnx", spec)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", CASES)
def test_the_result_is_one_clean_file_that_fits_a_gpu(name):
    adoption = adopted(name)
    model = onnx.load(adoption.path)
    onnx.checker.check_model(model, full_check=True)
    assert adoption.off_gpu == {"cuda": [], "webgpu": []}
    assert adoption.family or (SPECS / name).with_suffix(".toml").exists()
    assert not any(node.doc_string or node.metadata_props or node.name for node in model.graph.node)
    assert b"Traceback" not in adoption.path.read_bytes()
    assert b'File "' not in adoption.path.read_bytes()


@pytest.mark.parametrize("name", CASES)
def test_a_result_runs_natively(name):
    native.need_extension()
    assert rlserve.load(adopted(name)).engine == "native"
    for build in native.BUILDS:
        ours, theirs = native.on_both(adopted(name), build)
        if "go1" in name and build in ("portable", "16-lanes"):  # The one known miss, which docs/format.md states.
            np.testing.assert_allclose(ours.pop("log_prob"), theirs.pop("log_prob"), rtol=1e-5, atol=2e-5)
        native.assert_agree(ours, theirs)


def test_the_originals_are_untouched():
    for name in CASES:
        adopted(name)
    index = (SHARED / "index.tsv").read_text()
    files = [path for name in CASES for path in (SHARED / name, *(SHARED / name).rglob("*")) if path.is_file()]
    assert [path for path in files if hashlib.sha256(path.read_bytes()).hexdigest() not in index] == []


def test_unity_versions_and_state_are_carried_over():
    match3 = rlserve.load(adopted("mlagents/v2_tf_match3.onnx")).manifest
    assert (match3["source"]["trainer"], match3["trainer_version"]) == ("ml-agents", "0.22.0")
    hybrid = rlserve.load(adopted("mlagents/v3_hybrid_lstm.onnx")).manifest
    assert [each["shape"] for each in hybrid["state"]] == [[2, 64]]
    assert (hybrid["actions"][0]["low"], hybrid["actions"][1]["sizes"]) == ([-1, -1], [2, 3])


@pytest.mark.parametrize("name", ["mjlab/humanoid_walk.onnx", "mjlab/g1_spinkick.onnx"])
def test_mjlab_gives_labelled_joint_targets(name):
    facts = {entry.key: entry.value.split(",") for entry in onnx.load(shared(name)).metadata_props}
    policy = rlserve.load(adopted(name))
    player = Player(name, policy, 1)
    player.draw()
    targets = np.array(facts["default_joint_pos"], float)
    targets += np.array(facts["action_scale"], float) * player.theirs()[0]["actions"][0]
    assert policy.manifest["actions"][0]["labels"] == facts["joint_names"]
    np.testing.assert_allclose(player.ours(policy.group(1))[0]["continuous"][0], targets, atol=1e-5)


@pytest.mark.parametrize("setting", ["temperature", "epsilon"])
@pytest.mark.parametrize("name", ["isaaclab/b2w_lstm.onnx", "mlagents/v3_visual_gridworld.onnx", "tfagents/cartpole"])
def test_a_sampling_setting_is_an_error_where_the_original_has_no_distribution(name, setting):
    with pytest.raises(rlserve.InputError, match=f"{setting} has no effect"):
        rlserve.load(adopted(name)).agent(**{setting: 0.5})


def test_an_original_that_never_explores_does_not_by_default():
    assert rlserve.load(adopted("playground/go1_joystick.onnx")).manifest["defaults"] == {"temperature": 0.0}
    assert rlserve.load(adopted("tensorforce/ppo_cartpole")).manifest["defaults"]["temperature"] == 1.0


def test_a_godot_file_decides_as_godot_does_by_default():
    name = "godot/lander_multidiscrete.onnx"
    policy = rlserve.load(adopted(name))
    player = Player(name, policy, 100)
    player.draw()
    best = [each.argmax(axis=1) for each in player.probabilities(player.theirs())]
    np.testing.assert_array_equal(player.ours(policy.group(100))[0]["discrete"].T, best)


def test_saved_models_keep_their_bounds():
    (force,) = rlserve.load(adopted("tensorforce/ppo_cartpole")).manifest["observations"]
    assert (force["low"], force["high"]) == ([-4.8, -3, -0.418879, -3], [4.8, 3, 0.418879, 3])
    (agents,) = rlserve.load(adopted("tfagents/cartpole")).manifest["observations"]
    assert agents["high"] == [0.5, None, pytest.approx(np.pi), None]


def test_a_spec_moves_a_robots_history_into_the_policy(adopt):
    """The loop that the robot's own code would run: five frames, each ending in the last action."""
    frame = [{"name": "proprio", "shape": [40], "history": 5}, {"name": "last", "feedback": "action", "history": 5}]
    spec = {"observations": frame, "history": {"layout": "by_frame"}, "actions": [{"clip": 3, "scale": 0.5}]}
    agent, (run, _) = adopt(shared("isaaclab/aliengo_mlp.onnx"), spec)[0].agent(), original("isaaclab/aliengo_mlp.onnx")
    frames, last = np.zeros((5, 52), "f"), np.zeros(12, "f")
    for obs in np.random.default_rng(0).uniform(-0.4, 0.4, (8, 40)).astype("f"):
        frames = np.vstack([frames[1:], np.hstack([obs, last])])
        last = run({"obs": frames.reshape(1, -1)})["actions"][0].clip(-3, 3)
        np.testing.assert_allclose(agent.act(obs).action, 0.5 * last, atol=1e-5)


def test_a_spec_adds_to_what_was_recognised(adopt):
    name = "playground/go1_joystick.onnx"
    observations = [
        {"name": "body", "shape": [33]},
        {"name": "last", "feedback": "joints"},
        {"name": "go", "shape": [3]},
    ]
    spec = {"observations": observations, "actions": [{"name": "joints", "scale": 0.5, "offset": 1}]}
    agent, (run, _), last = adopt(shared(name), spec)[0].agent(), original(name), np.zeros(12)
    for body in np.random.default_rng(0).uniform(-0.4, 0.4, (4, 33)):
        last = run({"obs": np.array([[*body, *last, 1, 0, 0]], "f")})["continuous_actions"][0]
        np.testing.assert_allclose(agent.act({"body": body, "go": [1, 0, 0]}).action, 1 + 0.5 * last, atol=1e-5)


@pytest.mark.parametrize("name", CASES)
def test_the_draft_is_a_spec(name, cli, tmp_path):
    """Where it asks nothing, it adopts as it stands. Where it asks, it refuses until it is answered."""
    draft = cli("adopt", shared(name), "--print-spec").out
    (tmp_path / "spec.toml").write_text(draft)
    asks = (SPECS / name).with_suffix(".toml").exists()
    assert ("# TODO" in draft) == asks
    result = cli("adopt", shared(name), "-o", tmp_path / "p.onnx", "--spec", tmp_path / "spec.toml")
    assert (result.status, "must say what action" in result.err) == ((2, True) if asks else (0, False)), result.err
