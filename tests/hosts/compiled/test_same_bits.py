"""1,000 sampled steps of a recurrent policy have one hash, on every compiler, processor and runtime."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import rlserve
from rlserve_runtime.format.policy_file import read_policy_file
from tests.hosts.build import run
from tests.hosts.compiled import toolchains
from tests.support.needs import need_programs
from tests.support.policies import stored

HERE = Path(__file__).parent

# Unless the stored file was exported again, a change here makes every recorded replay of a compiled policy differ, and
# so needs a line in the changelog.
HASHES = {"tanh_gru": 824505628, "beta_lstm": 4183078154}

pytestmark = pytest.mark.parametrize("name", HASHES)


@pytest.fixture
def source(name, tmp_path):
    rlserve.compile(stored(name), tmp_path, name="policy")
    shutil.copy(HERE / "hash.c", tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    "flags",
    [
        "-O0",
        "-O1",
        "-O2",
        "-Os",
        "-O3 -march=native",
        "-O3 -march=native -ffast-math",
        "-O2 -march=native -DRLSERVE_NO_VECTORS",
    ],
)
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_on_this_processor(name, source, compiler, flags):
    need_programs(compiler)
    run(compiler, *flags.split(), "hash.c", "policy.c", cwd=source)
    assert int(run(source / "a.out")) == HASHES[name]


@pytest.mark.parametrize("compiler", ["aarch64-linux-gnu-gcc", "clang --target=aarch64-linux-gnu"])
def test_on_aarch64(name, source, compiler):
    need_programs(compiler.split()[0], "aarch64-linux-gnu-gcc", "qemu-aarch64")
    run(*compiler.split(), "-O3", "-static", "hash.c", "policy.c", cwd=source)
    assert int(run("qemu-aarch64", source / "a.out")) == HASHES[name]


def test_on_a_cortex_m4f(name, source):
    assert int(toolchains.on_cortex_m(source, "hash.c", "policy.c")) == HASHES[name]


def test_as_a_library_on_aarch64(name, source):
    need_programs("aarch64-linux-gnu-gcc", "qemu-aarch64")
    rlserve.compile(stored(name), source, name="policy", target="library", platforms=["linux-arm64"])
    run("aarch64-linux-gnu-gcc", "hash.c", "linux-arm64/libpolicy.so", "-Wl,-rpath,$ORIGIN/linux-arm64", cwd=source)
    assert int(run("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", source / "a.out")) == HASHES[name]


def test_as_a_library_on_windows(name, source):
    need_programs("x86_64-w64-mingw32-gcc")
    rlserve.compile(stored(name), source, name="policy", target="library", platforms=["windows-x86_64"])
    run("x86_64-w64-mingw32-gcc", "hash.c", "windows-x86_64/policy.lib", "-o", "windows-x86_64/hash.exe", cwd=source)
    assert int(toolchains.on_wine(source / "windows-x86_64/hash.exe")) == HASHES[name]


@pytest.mark.parametrize("runtime", [toolchains.on_dotnet, toolchains.on_mono])
def test_in_csharp_with_no_garbage(name, tmp_path, runtime):
    library = rlserve.compile(stored(name), tmp_path, name="policy", target="library").files[-1]
    shutil.copy(HERE / "Hash.cs", tmp_path)
    assert runtime(tmp_path, library.parent).split() == [str(HASHES[name]), "0", "BadObservation", "1000"]


@pytest.mark.parametrize("host", ["node", "chromium"], indirect=True)
def test_as_webassembly(name, as_wasm, host):
    random, steps, found = 1, [], 2166136261
    for step in range(1000):
        obs = [((random := (random * 1664525 + 1013904223) % 2**32) >> 8) / 2**23 - 1 for _ in range(3)]
        temperature = {8: 0, 9: 0.75}.get(step % 10, 1)
        steps.append({"obs": {"obs": [obs]}, "mask": {}, "reset": [False], "temperature": temperature})
    (results,) = host((as_wasm(name), {"seed": 7, "ids": ["player-é"], "steps": steps}))
    actions = read_policy_file(stored(name)).manifest.actions
    for each in results:
        parts = [np.array(each["action"][action.name], action.tensor_type.dtype) for action in actions]
        for word in np.frombuffer(b"".join(map(bytes, [*parts, np.float32(each["log_prob"])])), np.uint32).tolist():
            found = (found ^ word) * 16777619 % 2**32
    assert found == HASHES[name]
