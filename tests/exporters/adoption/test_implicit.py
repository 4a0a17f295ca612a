"""Diffusion and flow policies, against the same arithmetic in numpy or PyTorch on the documented noise."""

import json
import tomllib

import numpy as np
import pytest
import torch
from scipy import stats

import rlserve
from tests.support.flow import CHUNK, SPEC, chunk_for, flow, normals
from tests.support.originals import graph

OBS = np.random.default_rng(0).normal(size=(3 * CHUNK, 5, 3)).astype("f")


@pytest.mark.parametrize("engine", ["native", "onnxruntime"])
@pytest.mark.parametrize("draws_inside", [False, True], ids=["a noise input", "a random op"])
def test_a_flow_replays_from_its_seed_alone_and_in_a_group(draws_inside, engine, adopt, record_property):
    _, adoption = adopt(flow(draws_inside), {"actions": [{"chunk": CHUNK}]} if draws_inside else SPEC)
    policy = rlserve.load(adoption, engine=engine)
    group, agent = policy.group(5, seed=7), policy.agent(seed=7, id=3)
    together, alone = [group.act(each) for each in OBS], [agent.act(each[3]) for each in OBS]
    actions = np.array([each.action for each in alone])
    expected = np.vstack([chunk_for(OBS[t, 3], normals(7, 3, t, 8)) for t in range(0, len(OBS), CHUNK)])
    record_property("worst", float(np.abs(actions - expected).max()))
    np.testing.assert_allclose(actions, expected, atol=1e-5)
    np.testing.assert_allclose([each.action[3] for each in together], actions, rtol=0, atol=1e-5 * (engine != "native"))
    assert np.isnan([alone[0].log_prob, *together[0].log_prob]).all()
    assert adoption.off_gpu == {"cuda": [], "webgpu": []}


@pytest.mark.parametrize("temperature", [0, 0.5])
def test_the_temperature_scales_the_noise(temperature, adopt):
    action = adopt(flow(), SPEC)[0].agent(seed=1, temperature=temperature).act(OBS[0, 0]).action
    np.testing.assert_allclose(action, chunk_for(OBS[0, 0], temperature * normals(1, 0, 0, 8))[0], atol=1e-5)


def test_each_draw_is_independent_and_keeps_its_mean_and_scale(adopt):
    nodes = (
        "a = RandomNormalLike<mean=1.0, scale=2.0>(x) b = RandomNormalLike(x) c = Add(b, x) y = Concat<axis=1>(a, c)"
    )
    nodes += " logits = Concat<axis=1>(x, x)"
    model = graph(f"g (float[N,1] x) => (float[N,2] logits, float[N,2] y) {{ {nodes} }}")
    spec = {"actions": [{"name": "logits", "sizes": 2}, {"name": "y", "distribution": "implicit"}]}
    action = adopt(model, spec)[0].group(4000, seed=0).act(np.zeros((4000, 1))).action
    for drawn, expected in zip(action["y"].T, [stats.norm(1, 2), stats.norm()], strict=True):
        assert stats.kstest(drawn, expected.cdf).pvalue > 1e-3
    assert np.abs(np.corrcoef([*action["y"].T, action["logits"]]) - np.eye(3)).max() < 0.06


def test_a_pytorch_diffusion_policy_draws_at_every_step(adopt, monkeypatch):
    class Diffusion(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.denoiser = torch.nn.Linear(5, 2)

        def forward(self, obs):
            x = torch.randn_like(obs[:, :2])
            for _ in range(3):
                x = x - 0.3 * self.denoiser(torch.cat([obs, x], 1)).tanh() + 0.1 * torch.randn_like(x)
            return x

    model = Diffusion()
    action = adopt(model, {"observations": [{"shape": 3}], "actions": [{}]})[0].agent(seed=2).act(OBS[0, 0]).action
    draws = iter(torch.tensor(normals(2, 0, 0, 8), dtype=torch.float32).reshape(4, 1, 2))
    monkeypatch.setattr(torch, "randn_like", lambda _: next(draws))
    np.testing.assert_allclose(action, model(torch.tensor(OBS[0, :1]))[0].detach(), atol=1e-5)


def test_its_log_has_no_log_prob_and_replays(adopt, cli, tmp_path):
    policy, adoption = adopt(flow(), SPEC)
    agent = policy.agent(seed=0, log=tmp_path / "log.jsonl")
    for obs in OBS:
        agent.act(obs[0])
    assert {json.loads(line)["log_prob"] for line in (tmp_path / "log.jsonl").read_text().splitlines()} == {None}
    assert cli("replay", adoption.path, tmp_path / "log.jsonl").status == 0
    assert "none: hosts give NaN" in cli("inspect", adoption.path).out
    assert cli("vectors", adoption.path, "-o", tmp_path / "vectors", "--steps", 2).status == 0
    assert json.loads((tmp_path / "vectors/default.json").read_text())["steps"][0]["log_prob"] == [None] * 3


def test_the_draft_of_a_flow_that_draws_its_own_noise_needs_only_its_chunk(adopt):
    with pytest.raises(rlserve.InputError) as raised:
        adopt(flow(draws_inside=True))
    policy, _ = adopt(flow(draws_inside=True), tomllib.loads(raised.value.draft.replace("# chunk", "chunk")))
    assert [policy.manifest["actions"][0][key] for key in ("distribution", "chunk", "shape")] == ["implicit", 4, [2]]


def test_noise_and_an_implicit_action_go_together(adopt):
    with pytest.raises(rlserve.InvalidModelError, match="give the action distribution = 'implicit'"):
        adopt(flow(), SPEC | {"actions": [{"distribution": "deterministic"}]})
    with pytest.raises(rlserve.InputError, match="draws no normal noise"):
        adopt(flow(), {"constants": {"x0": 0}, "actions": SPEC["actions"]})
