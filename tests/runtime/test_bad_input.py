import numpy as np
import pytest

import rlserve
from tests.support.diverging import assert_the_state_is_blamed, diverging
from tests.support.inputs import assert_same, batch, single

IDS = ["a", "b", "c"]


def put(name, index, value, dtype=None):
    def change(call):
        holder = call if name == "mask" else call["obs"]
        holder[name] = holder[name].astype(dtype or holder[name].dtype)
        holder[name][index] = value

    return change


def observe(name, value):
    return lambda call: call["obs"].update({name: value})


def argue(**arguments):
    return lambda call: call.update(arguments)


FAULTS = [
    (put("joints", (1, 2), np.nan), r"'joints' is nan at element 2 \('ankle'\) in row 1 \(agent 'b'\)", ["b"]),
    (put("joints", ([0, 2], 0), -np.inf), r"'joints' is -inf .* row 0 \(agent 'a'\) and 1 more", ["a", "c"]),
    (put("joints", (2, 0), 1e300, np.float64), r"'joints' is 1e\+300 .* finite float32", ["c"]),
    (put("gear", 1, 2), r"'gear' is 2 in row 1 .* from -1 to 1", ["b"]),
    (put("Camera", (0, 1, 1), 256, np.int64), r"'Camera' is 256 at element 3 in row 0", ["a"]),
    (put("mask", 2, False), r"'move' allows nothing in row 2", ["c"]),
    (put("mask", (1, 0), 0.5, float), r"mask of action 'move' is 0.5 .* 1 \(allowed\) or 0", ["b"]),
    (observe("joints", np.zeros((3, 4))), r"'joints' has shape \(3, 4\), but must have shape \(3, 3\)", []),
    (observe("joints", np.zeros((1, 3))), r"'joints' has 1 rows, but 3 agents", []),
    (observe("joints", np.zeros(3, np.float32)), r"'joints' has shape \(3,\)", []),
    (observe("joints", [[0, 0, 0], [0, 0], [0, 0, 0]]), r"'joints' in row 1 \(agent 'b'\) has shape \(2,\)", ["b"]),
    (observe("joints", np.full((3, 3), "1")), r"'joints' .* real numbers", []),
    (observe("joints", np.zeros((3, 3), complex)), r"'joints' .* real numbers", []),
    (observe("joints", None), r"'joints' is None", []),
    (observe("Camera", np.zeros((3, 2, 2), np.float32)), r"'Camera' has dtype float32.* 0 to 255", []),
    (observe("camera", 0), r"unknown key 'camera'", []),
    (lambda call: call["obs"].pop("gear"), r"lacks the key 'gear'", []),
    (argue(obs=np.zeros((3, 3))), r"must be a dict with the keys \['joints', 'Camera', 'gear'\]", []),
    (argue(mask=None), r"'move' was trained with masks", []),
    (argue(mask=np.ones((3, 4))), r"mask of action 'move' has shape \(3, 4\)", []),
    (argue(mask=np.ones((1, 5))), r"mask of action 'move' has 1 rows", []),
    (argue(mask={"moves": np.ones((3, 5))}), r"Did you mean 'move'", []),
    (argue(temperature=-1), r"temperature is -1", []),
    (argue(temperature=[1, np.nan, 1]), r"temperature is nan in row 1", ["b"]),
    (argue(epsilon=1.5), r"epsilon is 1.5.* from 0 to 1", []),
    (argue(reset=[True, False]), r"reset has 2 rows", []),
    (argue(reset=[0, 2, 0]), r"reset is 2 in row 1", ["b"]),
    (argue(ids=["a", "b", "z"]), r"lacks the ids \['z'\]", ["z"]),
    (argue(ids=["a", "b", "a"]), r"\['a'\] are repeated", ["a"]),
    (argue(ids="abc"), r"must be a list of ids", []),
    (argue(ids=["a", "b", 1.0]), r"is 1.0, but must be a whole number", []),
]


@pytest.mark.parametrize("subset", [False, True])
@pytest.mark.parametrize(("fault", "message", "ids"), FAULTS)
def test_a_refused_call_names_the_fault_and_changes_nothing(loaded, subset, fault, message, ids):
    rng = np.random.default_rng(0)
    group, twin = (loaded("recurrent").group(IDS, 3) for _ in range(2))
    first, (obs, mask), last = (batch(rng, 3) for _ in range(3))
    group.act(*first), twin.act(*first)
    call = {"obs": obs, "mask": mask, "reset": True, "ids": IDS if subset else None}
    fault(call)

    with pytest.raises(rlserve.InputError, match=message) as refusal:
        group.act(**call)

    assert list(refusal.value.ids) == ids
    assert_same(group.act(*last), twin.act(*last))


def test_a_refused_agent_goes_on_as_if_nothing_happened(loaded):
    obs, mask = single(np.random.default_rng(0))
    agent, twin = (loaded("recurrent").agent(3, id="x") for _ in range(2))
    for _ in range(8):
        with pytest.raises(rlserve.InputError, match=r"'joints' is inf .*agent 'x'"):
            agent.act(obs | {"joints": np.array([0, np.inf, 0], np.float32)}, mask)
        assert_same(agent.act(obs, mask), twin.act(obs, mask))


def test_a_batch_given_to_an_agent_points_to_groups(loaded):
    with pytest.raises(rlserve.InputError, match=r"no batch axis; use policy\.group"):
        loaded("ten_classes").agent().act(np.zeros((1, 10), np.float32))


@pytest.mark.parametrize("rows", [2, 300, 20_000])
def test_nan_is_found_at_any_batch_size_and_does_not_haunt_smaller_calls(loaded, rows):
    group, obs = loaded("ten_classes").group(rows), np.zeros((rows, 10), np.float32)
    obs[-1, 3] = np.nan
    for ids in (None, group.ids):
        with pytest.raises(rlserve.InputError) as refusal:
            group.act(obs, ids=ids)
        assert refusal.value.ids == (rows - 1,)
    with pytest.raises(rlserve.InputError):
        group.act(obs[-1:], ids=[0])
    assert group.act(obs[:-1], ids=range(rows - 1)).t.tolist() == [0] * (rows - 1)


@pytest.mark.parametrize("format", ["onnx", "savedmodel"])
def test_an_overflow_in_the_graph_is_not_clipped_into_an_action(loaded, format):
    with pytest.raises(rlserve.InputError, match=r"NaN or infinity in row 1 .* 'obs' reaches 1e\+20") as refusal:
        loaded("deterministic", format).group(2).act([[0, 0], [1e20, 0]])
    assert refusal.value.ids == (1,)


@pytest.mark.parametrize("format", ["onnx", "savedmodel"])
def test_nan_scores_never_become_an_action(tmp_path, format):
    spec = {"observations": [{"shape": 3}], "actions": [{"sizes": 3}]}
    policy = rlserve.load(rlserve.export(lambda x: x * x * x - x * x, tmp_path / "p", spec, format=format))
    for sampling in ({}, {"temperature": 0}, {"temperature": 0, "epsilon": 1}, {"temperature": 2, "epsilon": 0.5}):
        for obs in ([1, 1e30, 1], [1e30, 1, 1], [1, 1, 1e15]):
            with pytest.raises(rlserve.InputError, match="NaN or infinity"):
                policy.agent(**sampling).act(obs)


def test_the_largest_floats_are_not_mistaken_for_infinity(loaded):
    assert loaded("ten_classes").agent().act(np.array([0] * 9 + [3e38], np.float32)).action == 9


@pytest.mark.parametrize(
    "convert",
    [np.ndarray.tolist, np.float64, np.float16, np.int64, np.asfortranarray, lambda x: x.astype(">f4"),
     lambda x: np.repeat(x, 2, axis=1)[:, ::2], lambda x: tuple(x)],
)  # fmt: skip
def test_any_layout_of_the_same_numbers_gives_the_same_decision(loaded, convert):
    obs = np.random.default_rng(0).integers(-4, 5, (6, 10)).astype(np.float32)
    expected, actual = (loaded("ten_classes").group(6, 0).act(each) for each in (obs, convert(obs)))
    np.testing.assert_array_equal(actual.log_prob, expected.log_prob)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("ten_classes", {"seed": -1}, "seed is -1"),
        ("ten_classes", {"seed": 2**53}, "seed is 9007"),
        ("ten_classes", {"id": True}, "is True"),
        ("ten_classes", {"t": 0.5}, "t is 0.5"),
        ("ten_classes", {"extras": ["probs_action"]}, "Did you mean 'probs__action'"),
        ("ten_classes", {"deterministic": True, "temperature": 1}, "not both"),
        ("ten_classes", {"deterministic": "false"}, "must be True or False"),
        ("gaussian", {"epsilon": 0.1}, "no discrete action"),
        ("deterministic", {"temperature": 1}, "no distribution"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused(loaded, name, options, message):
    with pytest.raises(rlserve.InputError, match=message):
        loaded(name).agent(**options)


def test_a_mask_is_never_dropped_silently(loaded):
    with pytest.raises(rlserve.InputError, match="no discrete action"):
        loaded("gaussian").agent().act([1] * 4, mask=[1, 0])
    with pytest.raises(rlserve.InputError, match="allows nothing in branch 2"):
        loaded("branches").agent().act([0] * 12, mask=[1] * 5 + [0] * 3 + [1] * 4)


def test_a_refused_add_or_remove_leaves_the_group_whole(loaded):
    group = loaded("ten_classes").group(2)
    for change, ids in ((group.add, [5, 1]), (group.add, [5, 5]), (group.add, [5, -1]), (group.remove, [0, 9])):
        with pytest.raises(rlserve.InputError):
            change(ids)
    assert group.ids == (0, 1)


def test_a_masked_array_is_refused_only_if_it_has_missing_values(exported, loaded):
    policy, obs = loaded("ten_classes"), np.arange(10, dtype=np.float32)
    assert policy.agent(1).act(np.ma.array(obs)).action == policy.agent(1).act(obs).action
    holed = np.ma.masked_equal(obs, 3)
    for call in (
        lambda: policy.agent().act(holed),
        lambda: policy.agent().act(obs, np.ma.array(np.ones(10, bool), mask=holed.mask)),
        lambda: policy.group(1).act(holed[None]),
        lambda: policy.group(2).act([obs, holed]),
    ):
        with pytest.raises(rlserve.InputError, match="masked array with missing values"):
            call()


@pytest.mark.parametrize("name", ["auto", "onnxruntime"])
def test_a_state_that_diverged_is_named(name, tmp_path, cli):
    path = diverging(tmp_path)
    assert_the_state_is_blamed(rlserve.load(path, engine=name))
    assert cli("bench", path, "--engine", name, "--batch=1", "--batch=8", "--seconds=0.1").status == 0
