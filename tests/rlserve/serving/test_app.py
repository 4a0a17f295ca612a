"""The app in this process, where requests that are sent together are sure to share a batch."""

import base64
import gzip
import hashlib
import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families
from starlette.testclient import TestClient

import rlserve
from rlserve.serving.reload import logger
from rlserve.serving.served_policy import ServedPolicy
from tests.support.app import app_for, together
from tests.support.inputs import batch, single
from tests.support.server import replace, until

TEN = [0.0] * 10


def metrics(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}


def fields(rng):
    obs, mask = single(rng)
    return {"obs": {name: value.tolist() for name, value in obs.items()}, "mask": mask.tolist()}


def text(snapshot):
    return base64.b64encode(snapshot).decode()


def assert_decided(reply, decision):
    assert (reply["action"]["move"], reply["t"]) == (decision.action["move"], decision.t)
    assert reply["decision_id"] == decision.decision_id
    np.testing.assert_allclose(reply["action"]["aim"], decision.action["aim"], atol=1e-5)
    np.testing.assert_allclose(reply["log_prob"], decision.log_prob, atol=1e-4)


def test_any_replica_goes_on_as_the_embedded_agent_does_and_a_retry_changes_nothing(exported, loaded):
    replicas = [TestClient(app_for(exported("recurrent"))) for _ in range(2)]
    agent, rng, carried = (
        loaded("recurrent").agent(7, id="é-1", extras=["value"]),
        np.random.default_rng(0),
        {"id": "é-1"},
    )
    for step in range(12):
        given = fields(rng) | ({"temperature": 0.5, "epsilon": 0.2} if step % 3 else {})
        body = given | carried | {"reset": step == 5, "extras": ["value"]}
        reply, retry = (each.post("/act", json=body).json() for each in replicas)
        if step == 5:
            agent.reset()
        decision = agent.act(**given)
        assert reply == retry
        assert_decided(reply, decision)
        np.testing.assert_allclose(reply["extras"]["value"], decision.extras["value"], atol=1e-5)
        carried = {"snapshot": reply["snapshot"]}
    given, restored = fields(rng), loaded("recurrent").restore(base64.b64decode(reply["snapshot"]))
    assert_decided(replicas[0].post("/act", json=given | carried).json(), restored.act(**given))


def test_an_embedded_agents_snapshot_brings_its_own_seed_and_sampling_settings(exported, loaded):
    agent, rng = loaded("recurrent").agent(99, id=3, temperature=2.0), np.random.default_rng(0)
    agent.act(**fields(rng))
    client, snapshot = TestClient(app_for(exported("recurrent"), temperature=0.0)), text(agent.snapshot())
    for _ in range(3):
        given = fields(rng)
        reply = client.post("/act", json=given | {"snapshot": snapshot}).json()
        assert_decided(reply, agent.act(**given))
        snapshot = reply["snapshot"]


def test_requests_without_an_id_share_no_noise_and_one_batch(exported):
    app = app_for(exported("ten_classes"))
    replies = [each.json() for each in together(app, [{"obs": TEN}] * 200)]
    assert len({each["decision_id"] for each in replies}) == 200
    assert {each["action"] for each in replies} == set(range(10))
    found = metrics(TestClient(app))
    assert (found["rlserve_batch_size_count",], found["rlserve_decisions_total",]) == (1, 200)
    assert found["rlserve_requests_total", "act", "200"] == found["rlserve_request_seconds_bucket", "+Inf"] == 200


def test_each_bad_request_names_its_field_and_spares_its_batch(exported, loaded, tmp_path):
    rng, policy = np.random.default_rng(1), loaded("recurrent")
    good, saved = fields(rng), policy.agent(7, id="a").snapshot()
    unsound = saved[:-36] + np.float32("nan").tobytes()
    bad = [
        ("obs", {"obs": None}),
        ("obs", {"obs": [1, 2]}),
        *(
            ("obs", {"obs": good["obs"] | {"joints": x}})
            for x in ([0, float("nan"), 0], [1e39] * 3, [0], "abc", [[0], 0, 0])
        ),
        *(("obs", {"obs": good["obs"] | {"gear": x}}) for x in (2, 0.5, 10**30)),
        *(("mask", {"mask": x}) for x in (None, [0] * 5, [1], {"aim": [1]}, [2] * 5)),
        *(
            ("snapshot", {"snapshot": x})
            for x in ("!", 3, "é", "", text(saved[:-1]), text(saved.replace(b'"a"', b'"b"')))
        ),
        ("snapshot", {"snapshot": text(unsound + hashlib.sha256(unsound).digest())}),
        ("snapshot", {"snapshot": text(policy.group(2).snapshot())}),
        ("id", {"snapshot": text(saved), "id": "other"}),
        *(("id", {"id": x}) for x in (-1, True, 1.5, "\ud800", "x" * 257)),
        *(
            (key, {key: x})
            for key in ("seed", "t", "temperature", "epsilon", "reset", "extras")
            for x in (-1, "x", [[]])
        ),
        ("body", {"observation": 1}),
    ]
    fine = [fields(rng) | {"id": number} for number in range(len(bad))]
    bodies = [body for one, (_, fault) in zip(fine, bad, strict=True) for body in (one, good | fault)]
    replies = together(app_for(exported("recurrent"), log=tmp_path / "log"), bodies)
    assert [(each.status_code, each.json()["field"]) for each in replies[1::2]] == [(400, field) for field, _ in bad]
    assert 'obs.joints[1] ("knee") is NaN, but must be a number.' in replies[5].json()["error"]
    for body, reply in zip(fine, replies[::2], strict=True):
        assert_decided(reply.json(), policy.agent(7, id=body["id"]).act(body["obs"], body["mask"]))
    assert len((tmp_path / "log").read_text().splitlines()) == len(fine)


@pytest.mark.parametrize("field", ["obs", "id", "temperature"])
def test_deep_nesting_is_refused_and_spares_its_batch(exported, field):
    bad = json.dumps({"obs": TEN, field: "@"}).replace('"@"', '{"a":' * 1020 + "1" + "}" * 1020)
    replies = together(app_for(exported("ten_classes")), [{"obs": TEN}, bad, {"obs": TEN}])
    assert [each.status_code for each in replies] == [200, 400, 200]


def test_a_result_that_overflows_fails_alone(exported):
    replies = together(app_for(exported("gaussian")), [{"obs": [0, 0, x, 1]} for x in (1, -1, 1)])
    assert [each.status_code for each in replies] == [200, 400, 200]


@given(st.text(max_size=8) | st.integers(0, 2**53 - 1), st.integers(0, 2**53 - 2), st.integers(0, 10_000))
def test_a_reply_has_the_snapshot_that_an_embedded_agent_would(exported, loaded, id, t, place):
    agent, client = (
        loaded("ten_classes").agent(5, id=id, t=t, epsilon=0.25),
        TestClient(app_for(exported("ten_classes"))),
    )
    damaged = bytearray(data := agent.snapshot())
    damaged[place % len(data)] ^= 1
    agent.act(TEN)
    replies = [client.post("/act", json={"obs": TEN, "snapshot": text(each)}).json() for each in (data, damaged)]
    assert (replies[0]["snapshot"], replies[1]["field"]) == (text(agent.snapshot()), "snapshot")


def test_limits_answer_413_and_429_and_then_recover(exported):
    app = app_for(exported("ten_classes"), max_body=400, max_batch=2, max_queue=5)
    replies = together(app, [{"obs": TEN}] * 8)
    assert [each.status_code for each in replies] == [200] * 5 + [429] * 3
    assert replies[-1].headers["retry-after"] == "1"
    client = TestClient(app)
    assert metrics(client)["rlserve_batch_size_count",] == 3
    assert client.post("/act", json={"obs": TEN * 20}).status_code == 413
    rows = {"inputs": [{"name": "obs__obs", "datatype": "FP32", "shape": [3, 10], "data": TEN * 3}]}
    assert "--max-batch" in client.post("/v2/models/p/infer", json=rows).json()["error"]
    squeezed = client.post(
        "/v2/models/p/infer", content=gzip.compress(b" " * 9999), headers={"content-encoding": "gzip"}
    )
    assert (squeezed.status_code, client.post("/act", json={"obs": TEN}).status_code) == (413, 200)


def test_a_token_guards_all_but_the_probes_and_the_blank_page(exported):
    client = TestClient(app_for(exported("ten_classes"), token="sesame"))
    for headers, status in (
        ({}, 401),
        ({"authorization": "Bearer sesam"}, 401),
        ({"authorization": "bearer sesame"}, 200),
    ):
        assert client.post("/act", json={"obs": TEN}, headers=headers).status_code == status
        for path in ("/metrics", "/manifest", "/openapi.json", "/v2/models/p"):
            assert client.get(path, headers=headers).status_code == status
    assert [client.get(path).status_code for path in ("/v2/health/ready", "/docs")] == [200, 200]


def test_a_decision_that_cannot_be_logged_is_not_given(exported, tmp_path):
    (tmp_path / "logs").mkdir()
    client = TestClient(app_for(exported("ten_classes"), log=tmp_path / "logs/log"))
    shutil.rmtree(tmp_path / "logs")
    assert client.post("/act", json={"obs": TEN}).status_code == 503
    probes = ("/v2/health/ready", "/v2/models/p/ready", "/v2/health/live")
    assert [client.get(path).status_code for path in probes] == [503, 503, 200]
    (tmp_path / "logs").mkdir()
    assert [client.get(path).status_code for path in probes] == [200] * 3


@pytest.mark.parametrize("has_log", [False, True])
def test_a_client_that_drops_its_snapshot_is_told(exported, tmp_path, has_log):
    app, rng = app_for(exported("recurrent"), log=tmp_path / "log" if has_log else None), np.random.default_rng(0)
    first, second = (fields(rng) | {"id": "player"} for _ in range(2))
    bodies = [first, first, second, second | {"t": 57}, second | {"t": 57, "reset": True}]
    replies = [together(app, [body])[0] for body in bodies]
    assert [(each.status_code, each.json().get("field")) for each in replies] == [
        *[(200, None)] * 2,
        (409, "id"),
        (400, "snapshot"),
        (200, None),
    ]


@pytest.mark.parametrize("state", ["refuse", "reset", "keep"])
def test_a_good_file_is_swapped_in_and_a_bad_one_is_not(exported, loaded, tmp_path, state, caplog):
    path, given = shutil.copy(exported("recurrent"), tmp_path / "p.onnx"), fields(np.random.default_rng(0))
    with TestClient(app_for(path, poll=0.01, state=state)) as client:
        first = client.post("/act", json=given).json()
        for count, data in enumerate([path.read_bytes()[:-9], exported("ten_classes").read_bytes()], 1):
            replace(path, data)
            until(lambda count=count: metrics(client)["rlserve_swaps_total", "refused"] == count)
            assert client.post("/act", json=given).json()["policy_id"] == first["policy_id"]
        assert "does not fit the running policy" in caplog.text
        replace(path, exported("retrained").read_bytes())
        until(lambda: ("rlserve_policy_info", loaded("retrained").manifest["id"]) in metrics(client))
        body = given | {"snapshot": first["snapshot"]}
        reply = client.post("/act", json=body)
        if state == "refuse":
            assert (reply.status_code, reply.json()["field"]) == (409, "snapshot")
            reply = client.post("/act", json=body | {"reset": True})
    agent = loaded("retrained").restore(base64.b64decode(first["snapshot"]), state=state.replace("refuse", "reset"))
    assert_decided(reply.json(), agent.act(**given))
    assert reply.json()["reset"] == (state != "keep")


def tensor(name, datatype, array):
    return {"name": name, "datatype": datatype, "shape": list(np.shape(array)), "data": np.ravel(array).tolist()}


def tensors(obs, mask):
    types = {"joints": "FP32", "Camera": "UINT8", "gear": "INT32"}
    inputs = [tensor(f"obs__{name.lower()}", datatype, obs[name]) for name, datatype in types.items()]
    return [*inputs, tensor("mask__move", "FP32", mask * 1.0)]


def test_infer_takes_the_graphs_own_state_tensors(exported, loaded):
    client, group = TestClient(app_for(exported("recurrent"))), loaded("recurrent").group(3, 7)
    state, rng = np.zeros((3, 8)), np.random.default_rng(0)
    for t in range(4):
        obs, mask = batch(rng, 3)
        own = [
            tensor("id", "INT64", [0, 1, 2]),
            tensor("t", "INT64", [[t]] * 3),
            tensor("state__memory", "FP32", state),
        ]
        reply = client.post("/v2/models/p/infer", json={"id": "r", "inputs": tensors(obs, mask) + own}).json()
        outputs = {each["name"]: np.reshape(each["data"], each["shape"]) for each in reply["outputs"]}
        np.testing.assert_allclose(outputs["action__aim"], group.act(obs, mask).action["aim"], atol=1e-5)
        state = outputs["next_state__memory"]
    assert reply["id"] == "r"
    assert [client.get(f"/v2/models/{x}").status_code for x in ("p/versions/1/ready", "q", "p/versions/2")] == [
        200,
        404,
        404,
    ]


def infer(client, *inputs, **fields):
    return client.post("/v2/models/p/infer", json={"inputs": inputs, **fields})


def test_infer_sends_every_output_of_the_metadata_unless_some_are_named(exported):
    client, obs = TestClient(app_for(exported("ten_classes"))), tensor("obs__obs", "FP32", [TEN])
    reply = infer(client, obs, id="a\tb\u00a0").json()
    listed = [each["name"] for each in client.get("/v2/models/p").json()["outputs"]]
    assert ([each["name"] for each in reply["outputs"]], reply["id"]) == (listed, "a\tb\u00a0")
    assert "probs__action" in listed
    assert [each["name"] for each in infer(client, obs, outputs=[{"name": "log_prob"}]).json()["outputs"]] == [
        "log_prob"
    ]
    assert client.get("/v2/", follow_redirects=False).json() == client.get("/v2").json()


def test_nested_data_must_have_the_tensors_shape(exported):
    client, rows = TestClient(app_for(exported("ten_classes"))), np.arange(20.0).reshape(2, 10)
    flat, ids = tensor("obs__obs", "FP32", rows), tensor("id", "BYTES", ["a", "b"])
    assert (
        infer(client, flat | {"data": rows.tolist()}, ids).json()["outputs"]
        == infer(client, flat, ids).json()["outputs"]
    )
    assert "nested as [10, 2]" in infer(client, flat | {"data": rows.T.tolist()}).json()["error"]


def test_a_parameter_that_would_be_expected_to_change_the_decision_is_not_passed_over(exported):
    client, obs = TestClient(app_for(exported("ten_classes"))), tensor("obs__obs", "FP32", [TEN])
    given = [{"sequence_id": 5, "sequence_start": True}, {"temperature": 0}, {"priority": 1, "sequence_id": 0}]
    assert [infer(client, obs, parameters=each).json().get("field") for each in given] == [*["parameters"] * 2, None]


def test_an_empty_snapshot_may_come_with_state(exported):
    """A client that is generated from the metadata sends every input."""
    client = TestClient(app_for(exported("recurrent")))
    inputs = [*tensors(*batch(np.random.default_rng(0), 1)), tensor("state__memory", "FP32", np.ones((1, 8)))]
    reply = infer(client, *inputs, tensor("snapshot", "BYTES", [""]), outputs=[{"name": "snapshot"}]).json()
    again = infer(client, *inputs, tensor("snapshot", "BYTES", reply["outputs"][0]["data"]))
    assert again.json()["field"] == "state__memory"


def test_the_name_of_an_encoding_has_no_case(exported):
    body = gzip.compress(json.dumps({"inputs": [tensor("obs__obs", "FP32", [TEN])]}).encode())
    client = TestClient(app_for(exported("ten_classes")))
    assert client.post("/v2/models/p/infer", content=body, headers={"content-encoding": "GZip"}).status_code == 200


def test_a_fault_of_the_servers_own_is_an_error_object_too(exported, monkeypatch, caplog):
    monkeypatch.setattr(ServedPolicy, "decide", lambda *_: 1 / 0)
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    reply = infer(TestClient(app_for(exported("ten_classes"))), tensor("obs__obs", "FP32", [TEN]))
    assert (reply.status_code, list(reply.json())) == (500, ["error", "field"])
    assert "ZeroDivisionError" in caplog.text


def test_a_retry_in_a_batch_with_a_masked_request_is_still_a_retry(exported, cli, tmp_path):
    log, rewards, request = tmp_path / "log", tmp_path / "rewards", {"obs": TEN, "id": "a"}
    app, mask = app_for(exported("ten_classes"), log=log), [0, *[1] * 9]
    together(app, [request])
    replies = together(app, [request, request | {"id": "b", "mask": mask}, request | {"mask": mask}])
    assert [each.status_code for each in replies] == [200, 200, 409]
    rewards.write_text("id,reward\na,1\nb,0\n")
    found = json.loads(cli("eval", exported("ten_classes"), "--logs", log, "--rewards", rewards, "--json").out)
    assert (found["duplicate_decisions"]["count"], found["conflicting_decisions"]["count"]) == (1, 0)


def test_an_empty_id_is_no_id(exported):
    client = TestClient(app_for(exported("ten_classes")))
    first, second = (client.post("/act", json={"obs": TEN, "id": ""}).json() for _ in range(2))
    assert first["decision_id"] != second["decision_id"]
    inputs = [
        tensor("obs__obs", "FP32", [TEN] * 2),
        tensor("snapshot", "BYTES", [first["snapshot"], ""]),
        tensor("id", "BYTES", ["", "new"]),
    ]
    reply = client.post("/v2/models/p/infer", json={"inputs": inputs, "outputs": [{"name": "decision_id"}]}).json()
    assert reply["outputs"][0]["data"] == [f"s7-t1-{first['id']}", "s7-t0-new"]


def test_state_with_an_id_needs_t_or_every_step_would_share_noise(exported):
    client = TestClient(app_for(exported("recurrent")))
    inputs = [*tensors(*batch(np.random.default_rng(0), 1)), tensor("state__memory", "FP32", np.ones((1, 8)))]
    assert client.post("/v2/models/p/infer", json={"inputs": inputs}).status_code == 200
    reply = client.post("/v2/models/p/infer", json={"inputs": [*inputs, tensor("id", "BYTES", ["a"])]})
    assert (reply.status_code, reply.json().get("field")) == (400, "t")


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3) | st.sampled_from(["BYTES", "id"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["name", "binary_data_size"]), inner),
    max_leaves=5,
)


@given(st.integers(0, 3), st.sampled_from(["name", "datatype", "shape", "data", "parameters"]), JSON)
def test_a_malformed_tensor_is_refused_by_name(exported, index, key, value):
    inputs = tensors(*batch(np.random.default_rng(0), 2))
    inputs[index][key] = value
    (reply,) = together(app_for(exported("recurrent")), [{"inputs": inputs}], "/v2/models/p/infer")
    assert reply.status_code == 400 or (key == "parameters" and reply.status_code == 200) or key == "data"
    assert reply.status_code == 200 or reply.json()["field"]


@pytest.mark.parametrize("name", ["recurrent", "branches", "deterministic"])
def test_the_documents_examples_work(exported, name):
    client = TestClient(app_for(exported(name)))
    for path, item in client.get("/openapi.json").json()["paths"].items():
        body = (
            item["post"]["requestBody"]["content"]["application/json"]["schema"]["examples"][0]
            if "post" in item
            else None
        )
        assert client.request(next(iter(item)), path, json=body).status_code == 200


def test_a_saved_model_is_served_too(exported, loaded):
    reply = TestClient(app_for(exported("ten_classes", "savedmodel"))).post("/act", json={"obs": TEN, "id": "x"})
    assert reply.json()["action"] == rlserve.load(exported("ten_classes")).decide(TEN, id="x", seed=7).action


@pytest.mark.parametrize(
    ("origin", "host", "status"),
    [
        ("https://other.example", "127.0.0.1:8000", 403),
        ("http://other.example:8000", "other.example:8000", 403),
        ("http://localhost:3000", "localhost:8000", 403),
        ("null", "127.0.0.1:8000", 403),
        ("http://127.0.0.1:8000", "127.0.0.1:8000", 200),
        ("http://localhost:8000", "localhost:8000", 200),
        ("http://[::1]:8000", "[::1]:8000", 200),
    ],
)
def test_another_sites_page_cannot_decide_without_a_token(exported, tmp_path, origin, host, status):
    log, body = tmp_path / "log", json.dumps({"obs": TEN})
    headers = {"origin": origin, "host": host, "content-type": "text/plain"}
    client = TestClient(app_for(exported("ten_classes"), log=log))
    assert client.post("/act", content=body, headers=headers).status_code == status
    assert (client.post("/v2/models/p/infer", content=body, headers=headers).status_code == 403) == (status == 403)
    assert bool(log.read_bytes()) == (status == 200)
    guarded = TestClient(app_for(exported("ten_classes"), token="secret"))
    assert guarded.post("/act", content=body, headers=headers | {"authorization": "Bearer secret"}).status_code == 200
