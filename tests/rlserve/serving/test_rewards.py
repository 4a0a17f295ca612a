"""`POST /reward`, and the file that it writes."""

import json
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st
from starlette.testclient import TestClient

import rlserve
from rlserve.logs.rewards import Rewards, read_rewards
from rlserve.logs.tally import Tally
from rlserve.serving.rewards import RewardFile
from tests.support.app import app_for, together
from tests.support.faults import files_limited_to
from tests.support.shop import VISITOR

ONE = {"decision_id": "a", "reward": 1}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "rewards.jsonl"


@pytest.fixture
def client(shop, path):
    return TestClient(app_for(shop, rewards=path, max_batch=3))


def read(path, torn=None):
    return list(read_rewards(Rewards(paths=(path,)), torn))


def test_rewards_join_the_log_as_they_are(cli, shop, path, tmp_path):
    app = app_for(shop, rewards=path, log=tmp_path / "log")
    replies = [each.json() for each in together(app, [{"obs": VISITOR, "id": f"é,{n}"} for n in range(200)])]
    rewards = [{"decision_id": each["decision_id"], "reward": each["label"] == "discount"} for each in replies]
    rewards[0]["decision_id"] = replies[0]["id"]
    answers = together(app, [rewards[0], rewards[0], [], rewards[1:]], "/reward")
    assert [each.json() for each in answers] == [{"recorded": count} for count in (1, 1, 0, 199)]
    found = json.loads(cli("eval", shop, "--logs", tmp_path / "log", "--rewards", path, "--json").out)
    assert found["logged"]["value"] == pytest.approx(sum(each["reward"] for each in rewards) / 200)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    shown = TestClient(app).get("/metrics").text
    assert "rlserve_rewards_total 201.0" in shown
    assert 'rlserve_requests_total{route="reward",status="200"} 4.0' in shown


@given(st.text(min_size=1).filter(lambda id: id == id.strip()), st.floats(-1e37, 1e37) | st.integers(-99, 99))
def test_what_is_accepted_is_read_back(shop, tmp_path_factory, id, reward):
    path = tmp_path_factory.mktemp("rewards") / "rewards"
    together(app_for(shop, rewards=path), [{"decision_id": id, "reward": reward}], "/reward")
    assert read(path) == [(id, reward)]


@pytest.mark.parametrize(
    ("body", "status", "field"),
    [
        *((ONE | {"reward": x}, 400, "reward") for x in (None, "1", [1], float("nan"), float("inf"), 1e38)),
        *((ONE | {"decision_id": x}, 400, "decision_id") for x in (None, "", 5, "x" * 300)),
        *((x, 400, "body") for x in (1, None, {"decision_id": "a"}, {"reward": 1}, ONE | {"rewards": 1})),
        ([ONE, ONE | {"reward": None}], 400, "[1].reward"),
        ([ONE, 1], 400, "[1]"),
        ([ONE] * 4, 413, "body"),
    ],
)
def test_a_bad_request_records_nothing(client, path, body, status, field):
    reply = client.post("/reward", content=json.dumps(body))
    assert (reply.status_code, reply.json()["field"], path.read_bytes()) == (status, field, b"")


def test_it_is_guarded_as_decisions_are(shop, client, path):
    assert client.post("/reward", json=ONE, headers={"origin": "https://other.example"}).status_code == 403
    assert TestClient(app_for(shop, rewards=path, token="t")).post("/reward", json=ONE).status_code == 401
    assert TestClient(app_for(shop, rewards=path, max_body=9)).post("/reward", json=ONE).status_code == 413
    assert path.read_bytes() == b""


def test_only_a_server_with_the_flag_offers_it(shop, client):
    plain = TestClient(app_for(shop))
    assert "--rewards FILE" in plain.post("/reward", json=ONE).json()["error"]
    assert "/reward" not in plain.get("/openapi.json").json()["paths"]
    route = client.get("/openapi.json").json()["paths"]["/reward"]["post"]
    (example,) = route["requestBody"]["content"]["application/json"]["schema"]["examples"]
    assert client.post("/reward", json=example).status_code == 200


def test_a_full_disk_records_none_of_a_request_and_the_server_is_not_ready(client, path):
    client.post("/reward", json=ONE)
    before = path.read_bytes()
    with files_limited_to(2 * len(before) + 5):
        statuses = [client.post("/reward", json=[ONE] * 3).status_code, client.get("/v2/health/ready").status_code]
    assert (statuses, client.get("/v2/health/ready").status_code, path.read_bytes()) == ([503, 503], 200, before)


@pytest.mark.parametrize("has_locks", [True, False])
def test_a_line_that_a_kill_cut_short_costs_no_other(path, has_locks):
    RewardFile(path).write([ONE | {"reward": 125}])
    line = path.read_bytes()
    for length in range(1, len(line) - 1):
        path.write_bytes(line[:length] + line * (not has_locks))
        RewardFile(path).write([ONE]) if has_locks else None
        assert (read(path, torn := Tally()), torn.count) == ([("a", 1 if has_locks else 125)], 1)


def test_writers_share_the_file_and_follow_its_rotation(path):
    writers = [RewardFile(path) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: writers[n % 4].write([ONE | {"reward": n}] * 50), range(80)))
    path.rename(old := path.with_name("old"))
    writers[0].write([ONE])
    assert sorted(reward for _, reward in read(old)) == sorted(list(range(80)) * 50)
    assert read(path) == [("a", 1)]


def test_a_file_of_another_kind_is_refused_at_the_start(cli, shop, path, tmp_path):
    rlserve.load(shop).decide(VISITOR, id=0, log=tmp_path / "log")
    (tmp_path / "mine.csv").write_text("decision_id,reward\na,1\n")
    RewardFile(path).write([ONE])
    for flags, cause in (
        *((["--rewards", each], "is not a rewards file") for each in (shop, tmp_path / "log", tmp_path / "mine.csv")),
        (["--log", path], "is not a decision log"),
        (["--log", tmp_path / "new", "--rewards", tmp_path / "new"], "its own file"),
    ):
        result = cli("serve", shop, "--port", 0, *flags)
        assert (result.status, cause in result.err) == (2, True), result.err
