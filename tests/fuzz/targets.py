"""What each fuzzer does with its bytes. Only `rlserve.Error` may come out.

A target goes on past the parser to what uses its result, and mends checksums so that edits get that far.
"""

import contextlib
import functools
import hashlib
import io
import json
import re
import struct
import warnings
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import rlserve
from rlserve.cli import app
from rlserve.training import config
from rlserve_runtime.format import onnx_proto
from rlserve_runtime.format.nesting import layout_of, pack
from rlserve_runtime.format.policy_file import MANIFEST_KEY
from tests.support.cli import ROOT

FROZEN, POLICIES = ROOT / "tests/frozen/0.1.0", ROOT / "tests/policies"
CHECKPOINTS = ROOT / "tests/exporters/adoption/checkpoints"
RECURRENT, BANDIT = FROZEN / "policy.onnx", FROZEN / "logs/bandit.onnx"


@dataclass(frozen=True)
class Target:
    use: Callable[[bytes, Path], None]
    seeds: Callable[[], list[bytes]]

    def run(self, data, folder):
        """Whether the input was accepted."""
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", UserWarning)
                self.use(data, folder)
        except rlserve.Error:
            return False
        return True


def model(data, folder):
    _act(rlserve.load(_sealed(data)))


def original(data, folder):
    rlserve.adopt(data, folder / "adopted.onnx", FROZEN / "adopted/spec.toml")


def checkpoint(data, folder):
    """A pickle or JSON goes into a stored archive, whose checksums would stop an edit. Or else a whole file."""
    if data.startswith(b"\x80\x04"):
        return _read(CHECKPOINTS / "sb3_1_ppo.zip", vec_normalize=_written(folder / "vecnormalize.pkl", data))
    if data.startswith(b"\x80\x02}"):
        return _read(_with_member("rsl_rl_lstm.pt", "data.pkl", data), activation="elu")
    if data.startswith(b"{"):
        return _read(_with_member("sb3_1_ppo.zip", "data", data))
    return _read(data, activation="elu,none")


def _read(source, **options):
    from rlserve_exporters.adoption.read.by_kind import ReadOptions, read_original

    read_original(source, ReadOptions(**options))


def _with_member(name, member, data):
    with zipfile.ZipFile(CHECKPOINTS / name) as old, zipfile.ZipFile(file := io.BytesIO(), "w") as new:
        for each in old.namelist():
            new.writestr(each, data if Path(each).name == member else old.read(each))
    return file.getvalue()


def _checkpoints():
    members = [("rsl_rl_lstm.pt", "rsl_rl_lstm/data.pkl"), ("sb3_1_ppo.zip", "data")]
    files = ["sb3_1_ppo/vecnormalize.pkl", "mlp.safetensors", "skrl.pt", "rl_games_continuous.pt"]
    inner = [zipfile.Path(CHECKPOINTS / name, member) for name, member in members]
    return [each.read_bytes() for each in (*inner, *(CHECKPOINTS / name for name in files))]


def manifest(data, folder):
    proto = onnx_proto.Model.FromString(RECURRENT.read_bytes())
    next(pair for pair in proto.metadata_props if pair.key == MANIFEST_KEY.encode()).value = data
    path = _written(folder / "policy.onnx", _sealed(proto.SerializeToString()))
    _command("inspect", path)
    _command("inspect", path, "--json")
    _command("inspect", path, "--contract")
    policy = rlserve.load(path)
    _act(policy)
    _loaded(RECURRENT).agent().swap(policy)


def contract(data, folder):
    from rlserve_runtime.acting.policy import file_of
    from rlserve_runtime.compatibility.compare import against_contract, read_contract, require_fit

    wanted = read_contract(_written(folder / "contract", data))
    findings = against_contract(wanted, file_of(_loaded(RECURRENT)).manifest)
    str(require_fit("The policy", "the contract", findings, wanted.waivers))


def spec(data, folder):
    rlserve.adopt(FROZEN / "adopted/original.onnx", folder / "adopted.onnx", _written(folder / "spec", data))


def settings(data, folder):
    read = config.read_settings(_written(folder / "config", data))
    kind = config.config_class(("ppo", "dqn", "bandit")[len(data) % 3])
    config.build_config(kind, config.merged(config.preset(kind.algorithm, read.get("env")), read))


def snapshot(data, folder):
    """A line of JSON, and then the agents' bytes. Or else a snapshot as it stands."""
    if not data.startswith(b"RLSS"):
        header, _, agents = data.partition(b"\n")
        body = b"RLSS" + struct.pack("<II", 1, len(header)) + header + agents
        data = body + hashlib.sha256(body).digest()
    policy = _loaded(RECURRENT)
    actor = policy.restore(data, state="keep")
    actor.act(np.zeros((len(actor), 4) if isinstance(actor, rlserve.Group) else 4))
    actor.snapshot()
    policy.group(["own"]).add(data, state="reset")


def log(data, folder):
    from rlserve.logs.estimators import estimate
    from rlserve.logs.joining import Counts, joined
    from rlserve.logs.replaying import replay
    from rlserve.logs.rewards import Rewards
    from rlserve.logs.targets import Target, batches
    from rlserve_runtime.format.snapshot import RequestedOptions

    paths, recurrent = [_written(folder / "log.jsonl", data)], b'"state"' in data
    verified = _for_rows(RECURRENT if recurrent else BANDIT)
    replay(verified, paths, 1e-4)
    if not recurrent:
        chunks = joined(paths, Rewards(paths=(FROZEN / "logs/rewards.csv",)), Counts())
        estimate(batches([Target(verified, RequestedOptions())], chunks))


def rewards(data, folder):
    from rlserve.logs.rewards import Rewards, read_rewards

    list(read_rewards(Rewards(paths=(_written(folder / "rewards", data),))))


def _files(*patterns):
    return lambda: [path.read_bytes() for pattern in patterns for path in sorted(ROOT.glob(pattern))]


def _manifests():
    return [onnx_proto.metadata(onnx_proto.Model.FromString(RECURRENT.read_bytes()), MANIFEST_KEY)]


def _snapshots():
    whole = _files("tests/frozen/*/*.snapshot")()
    ends = [12 + struct.unpack_from("<I", each, 8)[0] for each in whole]
    return whole + [each[12:end] + b"\n" + each[end:-32] for each, end in zip(whole, ends, strict=True)]


def _logs():
    logs = _files("tests/frozen/*/logs/bandit.jsonl", "tests/frozen/*/logs/memory.jsonl")()
    return [b"".join(each.splitlines(keepends=True)[:count]) for each in logs for count in (1, 3)]


def _configs():
    stored = [json.loads(each) for each in _files("tests/frozen/*/models/*/config.json")()]
    typed = _files("tests/frozen/*/config.toml", "examples/maze_curriculum.toml")()
    return typed + [json.dumps(each.get("config", each)).encode() + b" " * pad for each in stored for pad in range(3)]


_SMALL_POLICIES = [f"tests/policies/{name}.onnx" for name in ("deterministic", "gaussian", "linucb", "sequences")]
TARGETS = {
    "model": Target(model, _files("tests/frozen/*/policy.onnx", *_SMALL_POLICIES)),
    "manifest": Target(manifest, _manifests),
    "contract": Target(contract, _files("tests/frozen/*/contract.*")),
    "spec": Target(spec, _files("tests/frozen/*/adopted/spec.toml", "tests/exporters/adoption/specs/*/*.toml")),
    "config": Target(settings, _configs),
    "snapshot": Target(snapshot, _snapshots),
    "log": Target(log, _logs),
    "rewards": Target(rewards, _files("tests/frozen/*/logs/rewards.*")),
    "checkpoint": Target(checkpoint, _checkpoints),
    "original": Target(original, _files("tests/frozen/*/adopted/original.onnx")),
}

_loaded = functools.cache(rlserve.load)


@functools.cache
def _for_rows(path):
    from rlserve_runtime.engines.select import open_verified
    from rlserve_runtime.format.policy_file import read_policy_file

    return open_verified(read_policy_file(path))


def _written(path, data):
    path.write_bytes(data)
    return path


def _sealed(data):
    found = re.search(rb'"sha256": ?"([0-9a-f]{64})"', data)
    if not found:
        return data
    before, after = data[: found.start(1)], data[found.end(1) :]
    return before + hashlib.sha256(before + b"0" * 64 + after).hexdigest().encode() + after


def _act(policy):
    from rlserve_runtime.acting.policy import file_of

    described = file_of(policy).manifest
    leaves = [np.zeros(each.shape, each.dtype) for each in described.observations]
    agent = policy.agent(seed=0, extras=described.extras)
    agent.act(pack(layout_of(described.observations), leaves))
    policy.restore(agent.snapshot())


def _command(*arguments):
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "utf-8", "backslashreplace")):
        app(list(map(str, arguments)), standalone_mode=False)
