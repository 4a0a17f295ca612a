"""`rlserve compile` as a command. tests/hosts/compiled runs what it writes."""

import re

import numpy as np
import pytest

import rlserve
from rlserve.compiling.zig import PLATFORMS
from rlserve_runtime.compiler.from_onnx import walk
from tests.support.graphs import uncompilable
from tests.support.policies import stored


def test_c_is_the_default_and_it_says_what_memory_it_needs(cli, tmp_path):
    result = cli("compile", stored("8-64-64-4"), "-o", tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["policy_8_64_64_4.c", "policy_8_64_64_4.h"]
    assert "Flash: about 3" in result.out
    assert "bytes of stack, and 96 for each agent" in result.out


def test_the_same_policy_gives_the_same_files(tmp_path):
    first, second = (
        rlserve.compile(source, tmp_path / folder, name="same").files
        for source, folder in ((stored("recurrent"), "a"), (stored("recurrent").read_bytes(), "b"))
    )
    assert [path.read_bytes() for path in first] == [path.read_bytes() for path in second]


def test_it_writes_over_its_own_files_alone(cli, tmp_path):
    command = ["compile", stored("gaussian"), "-o", tmp_path]
    assert [cli(*command).status for _ in range(2)] == [0, 0]
    (tmp_path / "gaussian.h").unlink()
    (tmp_path / "gaussian.c").write_text("// Mine.")
    assert cli(*command).status == 2
    assert [path.read_text() for path in tmp_path.iterdir()] == ["// Mine."]


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        (None, [], "cannot be compiled: it uses Atan"),
        ("gaussian", ["--name=time"], "not the name of a system header. Try 'policy_time'"),
        ("gaussian", ["--weights=int4"], "weights cannot be 'int4'"),
        ("gaussian", ["--weights=int8", "--target=cuda"], "weights is only for the target c or wasm or library"),
        ("gaussian", ["--env=CartPole-v1"], "only for smaller weights"),
        ("48-256-LSTM128-12", ["--weights=int8", "--max-distance=1e-4"], "int8 weights change the actions"),
        ("gaussian", ["--target=cuda", "--arch=90"], "arch cannot be '90'. Choose from: sm_75"),
        ("gaussian", ["--target=ptx"], "target cannot be 'ptx'. Choose from: c, wasm, library, cuda"),
        ("gaussian", ["--name=../up"], "Try 'up'"),
        ("gaussian", ["--extras=vaule"], "no extra named 'vaule'"),
        ("gaussian", ["--target=wasm", "--fma"], "fma is only for the target c or library"),
        ("gaussian", ["--target=library", "--platform=amiga"], "Choose from: linux-x86_64"),
    ],
)
def test_it_says_what_is_wrong_and_writes_nothing(cli, tmp_path, name, flags, message):
    result = cli("compile", stored(name) if name else uncompilable(), "-o", tmp_path / "out", *flags)
    assert (result.status, message in result.err, (tmp_path / "out").exists()) == (2, True, False), result


def test_a_graph_that_the_compiler_reads_wrongly_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setitem(walk.OPS, "Tanh", walk.OPS["Sigmoid"])
    with pytest.raises(rlserve.InvalidModelError, match="does not act as its source did"):
        rlserve.compile(stored("8-64-64-4"), tmp_path)


def test_smaller_weights_are_measured_on_a_recording(cli, tmp_path):
    path, obs = stored("8-64-64-4"), np.random.default_rng(0).normal(size=(2000, 8)).astype(np.float32)
    np.savez(tmp_path / "steps.npz", obs=obs)
    exact, rounded = (
        rlserve.load(path, weights=w).group(2000, deterministic=True).act(obs) for w in ("float32", "int8")
    )
    assert 0.95 < (share := (exact.action == rounded.action).mean()) < 1
    flags = ["compile", path, "-o", tmp_path, "--weights=int8", "--observations", tmp_path / "steps.npz"]
    assert f"{share:.1%} of the discrete actions are the same" in cli(*flags).out
    assert cli(*flags, "--min-agreement=1").status == 2


def test_smaller_weights_are_measured_in_an_environment(cli, tmp_path):
    result = cli("compile", stored("others/pole_0"), "-o", tmp_path, "--weights=float16", "--env=CartPole-v1")
    assert re.search(r"steps of CartPole-v1:\n.*\n  The mean return goes from \d", result.out), result


@pytest.mark.slow
def test_no_platform_keeps_an_older_policy(tmp_path):
    for name, platform in (("recurrent", "linux-arm64"), ("retrained", "linux-x86_64")):
        rlserve.compile(stored(name), tmp_path, name="p", target="library", platforms=[platform])
    assert rlserve.load(stored("retrained")).manifest["id"].encode() in (tmp_path / "linux-arm64/libp.so").read_bytes()


@pytest.mark.slow
def test_one_machine_builds_for_every_platform(tmp_path):
    rlserve.compile(stored("recurrent"), tmp_path, name="p", target="library", platforms=PLATFORMS)
    # Each format's own mark of the processor, from the ELF, PE and Mach-O specifications.
    for path, mark in {
        "linux-x86_64/libp.so": b"\3\0\x3e\0",
        "linux-arm64/libp.so": b"\3\0\xb7\0",
        "windows-x86_64/p.dll": b"PE\0\0\x64\x86",
        "windows-arm64/p.dll": b"PE\0\0\x64\xaa",
        "macos-x86_64/libp.dylib": b"\xcf\xfa\xed\xfe\7\0\0\1",
        "macos-arm64/libp.dylib": b"\xcf\xfa\xed\xfe\x0c\0\0\1",
    }.items():
        assert mark in (tmp_path / path).read_bytes()[:256], path
