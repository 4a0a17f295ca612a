"""DLPack arrays in and out, by both routes."""

import gc

import numpy as np
import pytest

import rlserve
from rlserve_runtime.engines.gpu.discovery import open_cuda
from tests.cuda.arrays import OnDevice, WithExchange, on_host
from tests.gpu.parity import compare, mapped
from tests.support.inputs import assert_same, batch, single
from tests.support.policies import every_kind, stored

CPU = rlserve.load(stored("recurrent"), engine="onnxruntime")


def test_host_and_device_arrays_mix_and_an_agent_takes_them_too(gpu):
    rng, ours, theirs = np.random.default_rng(0), gpu("recurrent").agent(1), CPU.agent(1)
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
def test_every_check_runs_on_device_arrays(gpu, name, value, on_device):
    rng, ours, theirs = np.random.default_rng(0), gpu("recurrent").group(5, 1), CPU.group(5, 1)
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


def test_results_that_stay_on_the_device_are_checked_too(gpu):
    with pytest.raises(rlserve.InputError, match=r"computed NaN or infinity in row 1 .* reaches 1e\+20"):
        gpu("deterministic").group(2).act(OnDevice([[0, 0], [1e20, 0]]), on_device=True)


@pytest.mark.parametrize(
    ("obs", "message"),
    [
        (lambda: OnDevice(np.ones((2, 4), np.float32), strides=(4, 8)), "not contiguous"),
        (lambda: OnDevice(np.ones((2, 4), np.float16)), "dtype float16. On the device, pass float32 or float64"),
        (lambda: WithExchange(np.ones((3, 4), np.float32)), "has 3 rows, but 2 agents"),
        (lambda: WithExchange(np.ones((2, 4), np.float32), index=1), "is on cuda:1, but the policy is on cuda:0"),
    ],
)
def test_a_device_array_that_cannot_be_read_is_refused(gpu, obs, message):
    with pytest.raises(rlserve.InputError, match=message):
        gpu("gaussian").group(2).act(obs())


def test_an_empty_device_array_is_taken(gpu):
    decision = gpu("gaussian").group(0).act(OnDevice(np.ones((0, 4), np.float32)), on_device=True)
    assert decision.action.shape == (0, 2)


@pytest.mark.parametrize("name", every_kind())
def test_the_providers_route_gives_the_cpus_actions(provider_on_cpu, name):
    parity = compare(stored(name), provider_on_cpu(name), steps=12, to_device=OnDevice, from_device=on_host)
    assert parity.holds, parity


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int8", "int32", "int64", "float32"])
def test_masks_and_resets_come_in_any_dtype(gpu, dtype):
    rng, ours, theirs = np.random.default_rng(0), gpu("recurrent").group(9, 1), CPU.group(9, 1)
    for _ in range(3):
        (obs, mask), reset = batch(rng, 9), rng.random(9) < 0.5
        there = obs | {"gear": OnDevice(obs["gear"].astype(np.int32))}
        decision = ours.act(there, OnDevice(mask.astype(dtype)), reset=OnDevice(reset.astype(dtype)))
        assert_same(decision, theirs.act(obs, mask, reset=reset))


def test_a_library_with_only_dlpack_is_asked_to_order_our_stream(gpu):
    group, obs, stream = gpu("gaussian").group(2), OnDevice(np.ones((2, 4), np.float32)), open_cuda("cuda:0").stream
    group.act(obs)
    assert obs.streams == [stream]


@pytest.mark.parametrize(("current", "used"), [(0, 1), (4096, 4096)])
def test_a_step_runs_on_the_current_stream_of_a_library_that_names_it(fused, calls, monkeypatch, current, used):
    monkeypatch.setattr(WithExchange, "current_stream", current)
    group, obs, reset = fused("gaussian").group(2), WithExchange(np.ones((2, 4), "f")), OnDevice(np.ones(2, bool))
    calls()
    group.act(obs, reset=reset)
    assert {stream for name, _, stream in calls() if name not in ("allocate", "free", "wait_for_device")} == {used}
    assert (obs.streams, reset.streams) == ([], [used])


def test_a_results_memory_is_used_again_only_when_no_stream_can_be_reading_it(gpu, calls):
    group, obs = gpu("gaussian").group(3), np.ones((3, 4), np.float32)
    first = group.act(obs, on_device=True).action
    capsule, values, address = first.__dlpack__(), on_host(first), first._memory.address
    del first
    gc.collect()
    since_the_wait, addresses = set(), set()
    for _ in range(200):
        result = group.act(obs, on_device=True).action._memory.address
        assert result not in since_the_wait
        if "wait_for_device" in [name for name, *_ in calls()]:
            since_the_wait.clear()
        since_the_wait.add(result), addresses.add(result)
    assert address not in addresses
    assert len(addresses) < 100
    with (cuda := open_cuda("cuda:0")):
        np.testing.assert_array_equal(cuda.download(address, values.shape, values.dtype), values)
    del capsule
