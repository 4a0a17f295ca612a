"""Action chunks, held to a plain queue and to the ensemble as ACT's paper gives it."""

import collections
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rlserve
from rlserve_runtime.acting.policy import verified_of
from rlserve_runtime.engines.signature import FROM_QUEUE
from tests.hosts.compiled.in_c import InC
from tests.support.needs import need_programs
from tests.support.originals import graph, weight

ENGINES = ("native", "onnxruntime")


def plain_queue(network, steps):
    queue = collections.deque()

    def act(obs):
        if not queue:
            queue.extend(network(obs)[:steps])
        return queue.popleft()

    return act


def plain_ensemble(network, rate):
    chunks = []

    def act(obs):
        chunks.append(network(obs))
        now = len(chunks) - 1
        predictions = [chunk[now - made] for made, chunk in enumerate(chunks) if now - made < len(chunk)]
        return np.average(predictions, axis=0, weights=np.exp(-rate * np.arange(len(predictions))))

    return act


def chunked(folder, steps, **keys):
    """Returns the path of a linear policy with chunks of two joints, and its network."""
    model = graph(f"g (float[N,3] x) => (float[N,{2 * steps}] y) {{ y = MatMul(x, w) }}", w=(3, 2 * steps))
    spec = {"actions": [{"distribution": "deterministic", "chunk": steps, **keys}]}
    path = rlserve.adopt(model.SerializeToString(), folder / "chunked.onnx", spec).path
    return path, lambda obs: (obs @ weight(model, "w")).reshape(steps, 2)


@settings(max_examples=12)
@given(st.integers(1, 5), st.integers(1, 5), st.none() | st.sampled_from([0, 0.01, 2, -0.5]), st.integers(0, 99))
def test_each_member_of_a_group_follows_its_own_chunks_across_resets(tmp_path_factory, steps, execute, rate, seed):
    execute, rng = min(execute, steps), np.random.default_rng(seed)
    keys = {"execute": execute} if rate is None else {"ensemble": rate}
    path, network = chunked(tmp_path_factory.mktemp("chunks"), steps, scale=[2, 3], offset=1, high=2.5, **keys)
    start = lambda: plain_queue(network, execute) if rate is None else plain_ensemble(network, rate)  # noqa: E731
    for engine in ENGINES:
        group, plain = rlserve.load(path, engine=engine).group(3), [start() for _ in range(3)]
        for _ in range(14):
            ids = [0, 1, 2] if rng.random() < 0.7 else [2, 0]
            obs, resets = rng.standard_normal((len(ids), 3)), rng.random(len(ids)) < 0.1
            for row in np.compress(resets, ids):
                plain[row] = start()
            expected = np.minimum([plain[row](x) * [2, 3] + 1 for row, x in zip(ids, obs, strict=True)], 2.5)
            np.testing.assert_allclose(group.act(obs, ids=ids, reset=resets).action, expected, atol=1e-5)


@pytest.mark.parametrize("engine", ENGINES)
def test_the_network_runs_only_when_the_queue_is_empty(tmp_path, engine):
    policy = rlserve.load(chunked(tmp_path, 4, execute=3)[0], engine=engine)
    program, skipped = verified_of(policy).program(FROM_QUEUE, ()), []
    agent = policy.agent()
    if engine == "native":
        act = agent._stepper._from_queue
        spy = type("Spy", (), {"one": lambda _, *arguments: skipped.append(agent.t) or act.one(*arguments)})
        agent._stepper._from_queue = spy()
    for t in range(7):
        agent.act(np.ones(3, "f"))
        skipped += [t] * (engine == "onnxruntime" and agent._stepper._program is program)
    assert skipped == [1, 2, 4, 5]
    if engine == "onnxruntime":
        assert "obs__obs" not in program.inputs
    with pytest.raises(rlserve.InputError, match="is nan"):  # A reading is checked even when it is not needed.
        agent.act([np.nan, 0, 0])


def test_compiled_c_skips_the_network_too(tmp_path):
    need_programs("gcc")
    path, network = chunked(tmp_path, 4)
    compiled, plain = InC(path, tmp_path), plain_queue(network, 4)
    agent, obs, decision = compiled.agents(0, [0]), np.zeros(1, compiled.Obs), np.zeros(1, compiled.Decision)
    for obs["obs"] in np.random.default_rng(0).standard_normal((9, 3)):
        assert compiled.act(agent, obs, None, decision) == 0
        np.testing.assert_allclose(decision["action"][0], plain(obs["obs"][0]), atol=1e-6)
    functions = dict(re.findall(r"int (step_\w+)\(.*?\{\n(.*?)\n\}", (tmp_path / "policy.c").read_text(), re.DOTALL))
    assert {name: "layer_" in code for name, code in functions.items()} == {
        "step_in_general": True,
        "step_from_queue": False,
    }
    assert compiled.self_test() == 0


@pytest.mark.parametrize("engine", ENGINES)
def test_a_models_state_moves_only_when_it_runs_and_a_snapshot_keeps_the_queue(tmp_path, engine):
    model = graph("g (float[1,2] x, float[1,2] c) => (float[1,2] y, float[1,2] d) { d = Add(c, x) y = Neg(d) }")
    spec = {
        "state": [{"name": "sum", "source": "c", "next": "d"}],
        "actions": [{"distribution": "deterministic", "chunk": 2}],
    }
    policy = rlserve.load(rlserve.adopt(model.SerializeToString(), tmp_path / "p.onnx", spec), engine=engine)
    agent, seen = policy.agent(), []
    for _ in range(5):
        seen.append(agent.act([1, 10]).action.item())
        agent = policy.restore(agent.snapshot())
    assert seen == [-1, -10, -2, -20, -3]


def test_two_actions_share_a_chunk_step_by_step_in_the_callers_order(tmp_path):
    model = graph("g (float[N,2,3] x) => (float[N,2,3] y) { y = Neg(x) }")
    arm = {"name": "arm", "shape": 2, "labels": ["a", "b"], "order": ["b", "a"]}
    actions = [each | {"distribution": "deterministic", "chunk": 2} for each in (arm, {"name": "grip", "shape": 1})]
    agent = rlserve.load(rlserve.adopt(model.SerializeToString(), tmp_path / "p.onnx", {"actions": actions})).agent()
    seen = [agent.act([[-1, -2, -3], [-4, -5, -6]]).action for _ in range(2)]
    assert [[*each["arm"], *each["grip"]] for each in seen] == [[2, 1, 3], [5, 4, 6]]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"chunk": 5}, r"a chunk of 5 steps, but the model's output 'y' has shape \[3, 4\]"),
        ({"chunk": 4}, "The steps must be its first axis"),
        ({"chunk": 3, "execute": 4}, "executes 4 steps of a chunk that has 3"),
        ({"ensemble": 0.01}, "needs chunk"),
        ({"chunk": 3, "ensemble": -40}, "too steep"),
        ({"chunk": 3, "distribution": "gaussian", "stddev": 1}, "must be deterministic"),
    ],
)
def test_a_chunk_that_does_not_fit_is_refused(tmp_path, keys, message):
    model = graph("g (float[N,3,4] x) => (float[N,3,4] y) { y = Neg(x) }").SerializeToString()
    with pytest.raises(rlserve.InputError, match=message):
        rlserve.adopt(model, tmp_path / "p.onnx", {"actions": [{"distribution": "deterministic"} | keys]})


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize("keys", [{}, {"ensemble": 0.01}], ids=["queue", "ensemble"])
def test_a_transformer_shaped_like_act_gives_one_action_a_step(tmp_path, keys):
    import torch
    from torch import nn

    class Act(nn.Module):
        """An encoder over a latent, the joints and the scene, and a decoder with a learnt query for each step."""

        def __init__(self):
            super().__init__()
            self.joints, self.scene, self.head = nn.Linear(14, 32), nn.Linear(9, 32), nn.Linear(32, 14)
            self.latent, self.places, self.queries = (nn.Parameter(torch.randn(n, 1, 32)) for n in (1, 3, 20))
            self.transformer = nn.Transformer(32, 4, 2, 1, 64, dropout=0.1)

        def forward(self, joints, scene):
            tokens = torch.cat([self.latent, self.joints(joints)[None], self.scene(scene)[None]]) + self.places
            return self.head(self.transformer(tokens, self.queries)).transpose(0, 1)

    torch.set_num_threads(1)  # Its threads wait on one another for long when the cores are busy.
    torch.manual_seed(0)
    module, rng = Act().eval(), np.random.default_rng(0)
    spec = {
        "observations": [{"name": "joints", "shape": 14}, {"name": "scene", "shape": 9}],
        "actions": [{"distribution": "deterministic", "chunk": 20, **keys}],
    }
    path = rlserve.adopt(module, tmp_path / "act.onnx", spec).path

    def network(obs):
        return module(**{key: torch.tensor(x[None]) for key, x in obs.items()})[0].detach().numpy()

    for engine in ENGINES:
        agent, gaps = rlserve.load(path, engine=engine).agent(), []
        plain = plain_ensemble(network, 0.01) if "ensemble" in keys else plain_queue(network, 20)
        for _ in range(45):
            obs = {"joints": rng.standard_normal(14, "f"), "scene": rng.standard_normal(9, "f")}
            action = agent.act(obs).action
            gaps.append(np.abs(action - plain(obs)).max())
        assert action.shape == (14,)
        assert max(gaps) < 1e-5
