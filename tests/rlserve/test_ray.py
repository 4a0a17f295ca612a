"""On a cluster of two nodes, each with one CPU."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import pytest

import rlserve
from rlserve.ray_cluster import connected
from tests.support.cli import python
from tests.support.editing import edited
from tests.support.episodes import cartpole_actions, embedded_actions
from tests.support.server import replace, served, until
from tests.support.training import TINY, stored

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster():
    command = [sys.executable, Path(__file__).with_name("two_nodes.py")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        address = next(line for line in process.stdout if line.startswith("ADDRESS")).split()[1]
        with connected(address):
            yield address


def actors(kind):
    """Those that run, or wait for a node."""
    import ray

    return [x for x in ray._private.state.actors().values() if x["State"] != "DEAD" and kind in x["ActorClassName"]]


def replicas():
    """Each one's process id and node."""
    return {each["Pid"]: each["Address"]["NodeID"] for each in actors("ServeReplica") if each["State"] == "ALIVE"}


def test_killing_a_replica_in_mid_episode_changes_no_action(cluster, recurrent_cartpole, cli, tmp_path):
    path, log = shutil.copy(recurrent_cartpole, tmp_path / "live#1.onnx"), tmp_path / "log"
    with served(path, "--ray", cluster, "--replicas", 2, "--seed", 7, "--poll", 0.1, "--log", log) as server:
        before, carried, steps = replicas(), {"id": "player"}, 0
        assert len(before) == len(set(before.values())) == 2

        def attempt(body):
            try:
                reply = server.http.post("/act", json=body)
            except httpx.TransportError:
                return None
            assert reply.status_code == 200 or reply.status_code >= 500, reply.text
            return reply.is_success and reply.json()

        def act(obs, first):
            nonlocal carried, steps
            steps += 1
            if steps in (3, 6):  # In the end, a replica that saw none of the episode must answer.
                os.kill(list(before)[steps // 6], signal.SIGKILL)
            reply = until(lambda: attempt({"obs": obs.tolist(), "reset": first} | carried))
            carried = {"snapshot": reply["snapshot"]}
            return reply["action"]

        replace(path, b"broken")  # A replica that starts now must get the last good file.
        assert cartpole_actions(act, 3) == embedded_actions(rlserve.load(recurrent_cartpole), 7, "player", 3)
        replace(
            path, edited(recurrent_cartpole, tmp_path / "next", manifest=lambda m: m.update(id="next")).read_bytes()
        )
        until(lambda: all((attempt({"obs": [0] * 4}) or {}).get("policy_id") == "next" for _ in range(8)))
    assert server.process.returncode == 0
    until(lambda: not replicas())
    assert json.loads(cli("replay", recurrent_cartpole, log, "--json").out)["differ"] == 0


def test_three_replicas_fit_two_nodes_and_a_flood_is_turned_away(cluster, recurrent_cartpole):
    flags = ["--ray", cluster, "--replicas", 3, "--max-queue", 1]
    with served(recurrent_cartpole, *flags) as server, ThreadPoolExecutor(32) as threads:
        assert len(replicas()) == 3
        replies = threads.map(lambda _: server.http.post("/act", json={"obs": [0] * 4}), range(200))
        assert {(each.status_code, each.headers.get("retry-after")) for each in replies} == {(200, None), (429, "1")}


def test_a_stop_is_heard_while_the_replicas_wait_for_room(cluster, recurrent_cartpole):
    import ray

    taken = ray.util.placement_group([{"CPU": 1}] * 2)
    ray.get(taken.ready())
    command = [sys.executable, "-m", "rlserve", "serve", recurrent_cartpole, "--port", "0", "--ray", cluster]
    with subprocess.Popen(command) as process:
        try:
            until(lambda: actors("ServeReplica"))
            process.terminate()
            assert process.wait(60) == 143
        finally:
            process.kill()
            ray.util.remove_placement_group(taken)
    until(lambda: not actors("Serve"))


def test_a_ray_serve_that_would_ignore_the_address_is_refused(cluster, recurrent_cartpole, cli):
    from ray import serve

    with socket.create_server(("127.0.0.1", 0)) as free:
        address = {"host": "127.0.0.1", "port": free.getsockname()[1]}
    serve.start(http_options=address, proxy_location="HeadOnly")
    try:
        assert "with its own address" in cli("serve", recurrent_cartpole, "--port", 0, "--ray", cluster).err
    finally:
        serve.shutdown()


def test_eval_gives_the_same_returns(cluster, recurrent_cartpole, cli):
    flags = ["eval", recurrent_cartpole, "--episodes", 11, "--seed", 3, "--temperature", 2, "--json"]
    here = cli(*flags).out
    assert len(set(json.loads(here)["returns"])) > 3
    assert cli(*flags, "--ray", cluster).out == here


def test_training_gives_the_same_weights(cluster, tmp_path):
    settings = TINY | {"envs": 3, "rollout_steps": 32, "steps": 192, "dir": tmp_path}
    here, there = (
        rlserve.train("ppo", "CartPole-v1", run_id=str(x is None), ray=x, **settings) for x in (None, cluster)
    )
    np.testing.assert_equal(stored(there), stored(here))


def test_a_workers_error_arrives_as_itself(cluster, tmp_path):
    def factory(trainer=os.getpid()):  # noqa: B008
        import gymnasium as gym

        return gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda x: x if os.getpid() == trainer else np.nan)

    with pytest.raises(rlserve.InputError, match=r"^At step 2 the environment went wrong. The reward is nan"):
        rlserve.train("ppo", factory, dir=tmp_path, ray=cluster, **TINY)


def test_a_local_cluster_stays_on_loopback_and_starts_nothing_that_reports():
    code = """
from rlserve.ray_cluster import connected
with connected("local"):
    import ray
    from ray._common.usage import usage_lib
    started = ray._private.worker._global_node.all_processes
    print(ray.nodes()[0]["NodeManagerAddress"], "dashboard" in started, usage_lib.usage_stats_enabled())
"""
    clean = {key: value for key, value in os.environ.items() if not key.startswith("RAY_")}
    assert python(code, env=clean).split() == ["127.0.0.1", "False", "False"]
