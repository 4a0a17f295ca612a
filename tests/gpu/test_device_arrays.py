"""DLPack in and out. The CUDA code runs over a stand-in driver here, and the CPU provider computes."""

import ctypes
import gc
import importlib.util

import numpy as np
import pytest

import rlserve
from rlserve_runtime.engines.gpu.providers import device_lock
from rlserve_runtime.support.dlpack import DeviceArray
from tests.gpu.parity import compare, mapped
from tests.gpu.stand_in import OnDevice, take_calls
from tests.support.cli import python
from tests.support.inputs import assert_same, batch, single
from tests.support.needs import need
from tests.support.policies import every_kind, stored

CPU = rlserve.load(stored("recurrent"), engine="onnxruntime")


def brought_home(result):
    assert isinstance(result, DeviceArray)
    return np.asarray(result._memory)  # The stand-in's memory is the host's.


@pytest.fixture
def calls(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_CALLS", str(tmp_path / "calls"))
    return lambda: take_calls(tmp_path / "calls")


@pytest.mark.parametrize("name", every_kind())
def test_device_arrays_in_and_out_give_the_cpus_actions(cuda_on_cpu, name):
    parity = compare(stored(name), cuda_on_cpu(name), steps=12, to_device=OnDevice, from_device=brought_home)
    assert parity.holds, parity


def test_host_and_device_arrays_mix_and_an_agent_takes_them_too(cuda_on_cpu):
    rng, ours, theirs = np.random.default_rng(0), cuda_on_cpu("recurrent").agent(1), CPU.agent(1)
    for _ in range(3):
        obs, mask = single(rng)
        mixed = obs | {"joints": OnDevice(obs["joints"].astype(np.float64)), "gear": OnDevice(obs["gear"])}
        assert_same(ours.act(mixed, mask), theirs.act(obs, mask))


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize(
    ("name", "value"),
    [("joints", np.nan), ("joints", -np.inf), ("gear", 2), ("gear", -2), ("gear", 2**32), ("mask", 0), ("mask", 2),
     ("reset", 2)],
)  # fmt: skip
def test_every_check_runs_on_device_arrays(cuda_on_cpu, name, value, on_device):
    rng, ours, theirs = np.random.default_rng(0), cuda_on_cpu("recurrent").group(5, 1), CPU.group(5, 1)
    obs, mask = batch(rng, 5)
    assert_same(ours.act(obs, mask), theirs.act(obs, mask))
    given = {**mapped(np.copy, obs), "mask": mask.astype(np.uint8), "reset": np.ones(5, np.int64)}
    given[name][3] = value
    errors = []
    for group, arrays in ((ours, mapped(OnDevice, given)), (theirs, given)):
        with pytest.raises(rlserve.InputError) as caught:
            group.act({key: arrays[key] for key in obs}, arrays["mask"], reset=arrays["reset"], on_device=on_device)
        errors.append((str(caught.value), caught.value.ids))
    assert errors[0] == errors[1]
    assert_same(ours.act(obs, mask), theirs.act(obs, mask))


def test_results_that_stay_on_the_device_are_checked_too(cuda_on_cpu):
    with pytest.raises(rlserve.InputError, match=r"computed NaN or infinity in row 1 .* reaches 1e\+20"):
        cuda_on_cpu("deterministic").group(2).act(OnDevice([[0, 0], [1e20, 0]]), on_device=True)


@pytest.mark.parametrize(
    ("obs", "message"),
    [
        (OnDevice(np.ones((2, 8), np.float32)[:, :4]), "not contiguous"),
        (OnDevice(np.ones((2, 4), np.float16)), "dtype float16. On the device, pass float32 or float64"),
        (OnDevice(np.ones((3, 4), np.float32)), "has 3 rows, but 2 agents"),
        (OnDevice(np.ones((2, 4), np.float32), index=1), "is on cuda:1, but the policy is on cuda:0"),
    ],
)
def test_a_device_array_that_cannot_be_read_is_refused(cuda_on_cpu, obs, message):
    with pytest.raises(rlserve.InputError, match=message):
        cuda_on_cpu("gaussian").group(2).act(obs)


def test_an_empty_device_array_is_taken(cuda_on_cpu):
    decision = cuda_on_cpu("gaussian").group(0).act(OnDevice(np.ones((2, 8), np.float32)[:0, :4]), on_device=True)
    assert decision.action.shape == (0, 2)


def test_no_thread_touches_the_stream_out_of_turn(cuda_on_cpu):
    class Watchful(OnDevice):
        def __dlpack__(self, *, stream=None):
            held.append(device_lock._lock._is_owned())
            return super().__dlpack__(stream=stream)

    held = []
    cuda_on_cpu("gaussian").agent().act(Watchful(np.ones(4, np.float32)))
    assert held == [True]


def test_other_devices_refuse_device_arrays(webgpu):
    for policy in (webgpu("gaussian"), rlserve.load(stored("gaussian"))):
        with pytest.raises(rlserve.InputError, match=r"is on cuda:0\. Move it to the CPU"):
            policy.group(2).act(OnDevice(np.ones((2, 4), np.float32)))
    with pytest.raises(rlserve.DeviceError, match="Leave on_device out"):
        webgpu("gaussian").group(2).act(np.ones((2, 4)), on_device=True)


def test_work_follows_the_callers_stream_and_is_complete_on_return(cuda_on_cpu, stand_in_device, calls):
    group, obs = cuda_on_cpu("gaussian").group(2), OnDevice(np.ones((2, 4), np.float32))
    for _ in range(2):
        calls()
        group.act(obs, on_device=True)
    queued = [(name, stream) for name, _, stream in calls() if name not in ("allocate", "free", "wait_for_device")]
    assert obs.streams == [stand_in_device.stream] * 2
    names = ["within", "upload", "within", "within", "download", "wait"]
    assert queued == [(name, stand_in_device.stream) for name in names]


def test_a_results_memory_is_used_again_only_when_no_stream_can_be_reading_it(cuda_on_cpu, calls):
    group, obs = cuda_on_cpu("gaussian").group(1000), np.ones((1000, 4), np.float32)
    first = group.act(obs, on_device=True).action
    capsule, values, address = first.__dlpack__(), brought_home(first).copy(), brought_home(first).ctypes.data
    del first
    gc.collect()
    since_the_wait, addresses = set(), set()
    for _ in range(200):
        result = brought_home(group.act(obs, on_device=True).action).ctypes.data
        if "wait_for_device" in [name for name, *_ in calls()]:
            since_the_wait.clear()
        assert result not in since_the_wait
        since_the_wait.add(result), addresses.add(result)
    assert address not in addresses
    assert len(addresses) < 100
    assert ctypes.string_at(address, values.nbytes) == values.tobytes()
    del capsule


@pytest.mark.parametrize(("library", "module"), [("torch", "torch"), ("jax", "jax.numpy")])
def test_cpu_tensors_go_through_dlpack_too(library, module):
    need(importlib.util.find_spec(library), f"Install {library}.")
    code = f"""
import numpy as np, rlserve
from rlserve_runtime.support import dlpack
from tests.gpu.parity import mapped
from tests.support.policies import stored
from tests.support.inputs import assert_same, batch
from {module} import asarray, from_dlpack
policy, (obs, mask) = rlserve.load(stored("recurrent")), batch(np.random.default_rng(0), 3)
reset, columns = np.array([True, False, True]), asarray(obs["joints"].T.copy()).T
tensors = mapped(asarray, obs) | dict(joints=columns)
ours = policy.group(3, 1).act(tensors, asarray(mask), reset=asarray(reset), on_device=True)
assert_same(ours, policy.group(3, 1).act(obs, mask, reset=reset))
assert isinstance(dlpack.on_host("", columns).base, dlpack.Borrowed)
if hasattr(columns, "is_neg"):
    try:
        policy.group(3).act(tensors | dict(joints=columns._neg_view()), mask)
        raise SystemExit("A lazy sign was dropped.")
    except rlserve.InputError:
        pass
print(tuple(from_dlpack(ours.action["aim"]).shape))
"""
    assert python(code) == "(3, 2)\n"
