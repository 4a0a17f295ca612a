"""NVRTC, its cache, and `rlserve compile`."""

import dataclasses
import re
import time

import pytest

import rlserve
from rlserve_runtime.compiler.pipeline import Compiler
from rlserve_runtime.compiler.targets.cuda import render
from rlserve_runtime.compiler.targets.cuda_tiles import CARDS, wanted_rows
from rlserve_runtime.engines.gpu.discovery import open_cuda
from rlserve_runtime.format.policy_file import read_policy_file
from tests.support.cli import python
from tests.support.corpus import CORPUS, path_of
from tests.support.policies import stored

# From NVIDIA's table of compute capabilities.
SHARED_KILOBYTES = {"sm_75": 64, "sm_87": 163, "sm_90": 227, "sm_120": 99}


@pytest.fixture
def nvrtc():
    from rlserve_runtime.engines.gpu.fused import nvrtc

    return nvrtc


@pytest.fixture
def builds(nvrtc, monkeypatch, tmp_path):
    """The sources that were built, with an empty cache."""
    sources, build = [], nvrtc.build
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(nvrtc, "build", lambda source, arch: sources.append(source) or build(source, arch))
    return sources


@pytest.mark.parametrize("name", CORPUS)
def test_the_whole_graph_builds_for_each_architecture_with_no_spill(nvrtc, name, record_property):
    file = read_policy_file(path_of(name))
    for arch, kilobytes in SHARED_KILOBYTES.items():
        graph = Compiler(file.content, file.manifest).graph({}, [*file.manifest.outputs, *file.manifest.extras])
        source, start = render(graph, CARDS[arch], wanted_rows(CARDS[arch], 4096)), time.thread_time()
        cubin, log = nvrtc.build(source.text, arch)
        record_property("build", (time.thread_time() - start, name, arch))
        assert cubin.startswith(b"\x7fELF")
        assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}, log
        assert "warning" not in log
        assert "smem" not in log  # All of its shared memory is the dynamic kind, which the tile counts.
        assert source.tile.shared_bytes <= 1024 * kilobytes


def test_a_second_load_takes_the_cubin_from_the_cache_and_so_does_a_retrained_policy(builds):
    for name in ("recurrent", "recurrent", "retrained"):
        rlserve.load(stored(name), device="cuda")
    assert len(builds) == 1


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:99] + b"?" + data[100:]]
)
def test_a_damaged_entry_is_rebuilt(builds, tmp_path, damage):
    rlserve.load(stored("deterministic"), device="cuda")
    (entry,) = tmp_path.glob("rlserve/cubins/*")
    entry.write_bytes(damage(whole := entry.read_bytes()))
    for _ in range(2):
        rlserve.load(stored("deterministic"), device="cuda")
    assert (len(builds), entry.read_bytes()) == (2, whole)


def test_the_cache_is_private_and_bounded(builds, nvrtc, tmp_path, monkeypatch):
    monkeypatch.setattr(nvrtc, "_MOST_ENTRIES", 2)
    for number in range(3):
        nvrtc.cached_cubin(f"__global__ void kernel_{number}() {{}}", "sm_90")
    assert len(list(tmp_path.glob("rlserve/cubins/*"))) == 2
    assert (tmp_path / "rlserve/cubins").stat().st_mode & 0o777 == 0o700


def test_a_cache_that_cannot_be_written_costs_only_a_build(builds, tmp_path):
    (tmp_path / "rlserve").touch()
    assert rlserve.load(stored("deterministic"), device="cuda").engine == "fused"


def test_compile_writes_what_a_group_runs_and_needs_no_driver(builds, tmp_path):
    python(
        "import rlserve.cli; rlserve.cli.main()",
        "compile",
        stored("8-64-64-4"),
        "--target=cuda",
        "--arch=sm_90",
        "-o",
        tmp_path,
    )
    rlserve.load(stored("8-64-64-4"), device="cuda").group(4096)
    source, cubin = (tmp_path / f"policy_8_64_64_4.{suffix}" for suffix in ("cu", "cubin"))
    assert source.read_text() == builds[-1]
    assert cubin.read_bytes() in [entry.read_bytes()[32:] for entry in tmp_path.glob("rlserve/cubins/*")]


@pytest.mark.parametrize(
    ("arch", "driver_major", "message"),
    [
        ("sm_87", 12, "The driver is for CUDA 12.*nvidia-cuda-nvrtc-cu12"),
        ("sm_70", 13, "not for sm_70. The card is too old"),
        ("sm_990", 14, "not for sm_990. Upgrade nvidia-cuda-nvrtc"),
    ],
)
def test_a_driver_or_card_that_nvrtc_cannot_serve_is_the_machines_fault(cli, monkeypatch, arch, driver_major, message):
    cuda = open_cuda("cuda:0")
    monkeypatch.setattr(cuda, "card", dataclasses.replace(cuda.card, arch=arch))
    monkeypatch.setattr(cuda, "driver_major", driver_major)
    with pytest.raises(rlserve.DeviceError, match=message):
        rlserve.load(stored("gaussian"), device="cuda")
    assert cli("check", stored("gaussian"), "--device=cuda").status == 2
