"""Ordinary JSON in, and errors in JSON's words."""

import copy
import functools
import json
import re

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st
from starlette.testclient import TestClient

import rlserve
from rlserve.serving.mismatch import mismatch
from rlserve.serving.openapi import FIELDS
from tests.support.app import app_for, together
from tests.support.shop import OFFERS, VISITOR

PYTHON = re.compile(r"\b(None|True|False|nan|inf|dtype|dict|tuple|list|str|int|float\d*|int\d+|\w+Type|numpy)\b|\w\(\)")
KEYS = ["country", "basket", "joints", "Camera", "gear", "move"]
JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 3) | st.floats() | st.sampled_from(["DE", "", "x", 10**30]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=3),
    max_leaves=5,
)


@functools.cache
def schemas(client):
    route = client.get("/openapi.json").json()["paths"]["/act"]["post"]
    return [each["content"]["application/json"]["schema"] for each in (route["requestBody"], route["responses"]["200"])]


@pytest.fixture(scope="module")
def clients(shop, exported):
    return [TestClient(app_for(path)) for path in (shop, exported("recurrent"), exported("deterministic"))]


def test_labels_and_numbers_share_a_batch_and_a_reply_names_its_choice(shop, clients):
    forms = [VISITOR, {"country": 0, "basket": [1]}, {"country": "DE", "basket": [1.0]}, {"country": "X", "basket": 1}]
    bodies = [{"obs": obs, "id": id} for id, obs in enumerate(forms * 4)]
    request, answer = schemas(clients[0])
    for body, reply in zip(bodies, together(app_for(shop), bodies), strict=True):
        is_valid = jsonschema.Draft202012Validator(request).is_valid(body)
        assert (reply.status_code == 200) == is_valid == (body["obs"]["country"] != "X")
        if is_valid:
            action = rlserve.load(shop).decide({"country": 0, "basket": [1]}, id=body["id"], seed=7).action
            assert (reply.json()["action"], reply.json()["label"]) == (action, OFFERS[action])
            jsonschema.validate(reply.json(), answer)
    assert request["examples"] == [{"obs": {"country": "DE", "basket": 0}}]


def test_a_policy_without_labels_sends_none(clients):
    assert "label" not in clients[2].post("/act", json={"obs": [0, 0]}).json()


@pytest.mark.parametrize(
    ("body", "error"),
    [
        ([], "body: It is [], but must be an object."),
        ({"obs": ["DE", True]}, 'obs: It is ["DE", true], but must be an object with the keys ["country", "basket"].'),
        ({"obs": VISITOR | {"country": "de"}}, 'obs: obs.country cannot be "de". Did you mean "DE"?'),
        ({"obs": VISITOR | {"country": "PL"}}, 'obs: obs.country cannot be "PL". Choose from: "DE", "FR", "US".'),
        ({"obs": VISITOR | {"basket": None}}, "obs: obs.basket is null, but must be a number or an array of 1 item."),
        ({"obs": VISITOR | {"basket": [1, 2]}}, "obs: obs.basket has 2 items, but must be an array of 1 item."),
        ({"obs": VISITOR | {"Basket": 1}}, 'obs: It has the unknown key "Basket". Did you mean "basket"?'),
        ({"obs": VISITOR, "epsilon": "0.1"}, 'epsilon: It is "0.1", but must be a number from 0 to 1.0.'),
        ({"obs": VISITOR, "mask": [1, None, 0]}, "mask: mask[1] cannot be null. Send one of [0, 1, false, true]."),
    ],
)
def test_an_error_says_where_and_what_in_json(clients, body, error):
    assert clients[0].post("/act", json=body).json()["error"] == error


@pytest.mark.parametrize("field", [*FIELDS, *(f"obs.{key}" for key in KEYS[:-1])])
@given(value=JSON)
def test_no_error_speaks_python(clients, field, value):
    for client in clients:
        body = copy.deepcopy(schemas(client)[0]["examples"][0])
        *outer, key = field.split(".")
        holder = body["obs"] if outer else body
        if isinstance(holder, dict):
            holder[key] = value
            reply = client.post("/act", content=json.dumps(body))
            assert reply.status_code in (200, 400, 409)
            assert not PYTHON.search(reply.json().get("error", ""))


@given(st.sampled_from(["obs__country", "obs__basket", "seed", "id", "reset", "epsilon", "mask__offer"]), JSON)
def test_nor_does_one_about_a_tensor(clients, name, value):
    inputs = {"obs__country": ("BYTES", [1], ["FR"]), "obs__basket": ("FP32", [1, 1], [1])}
    shape = {"obs__basket": [1, 1], "mask__offer": [1, 3]}.get(name, [1])
    for datatype in ("BYTES", "BOOL", "INT64", "FP32"):
        sent = inputs | {name: (datatype, shape, [value] * shape[-1])}
        tensors = [{"name": key, "datatype": t, "shape": s, "data": data} for key, (t, s, data) in sent.items()]
        reply = clients[0].post("/v2/models/p/infer", content=json.dumps({"inputs": tensors}))
        assert reply.status_code in (200, 400, 409)
        assert not PYTHON.search(reply.json().get("error", ""))


@given(st.fixed_dictionaries({"country": JSON, "basket": JSON}) | JSON)
def test_a_mismatch_is_found_wherever_jsonschema_finds_one(clients, obs):
    schema = schemas(clients[0])[0]["properties"]["obs"]
    assert jsonschema.Draft202012Validator(schema).is_valid(obs) or mismatch(schema, obs, "obs")
