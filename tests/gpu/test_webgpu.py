"""Agents and groups on WebGPU."""

import os

import numpy as np
import pytest

import rlserve
from rlserve_runtime.support.dlpack import Borrowed, DeviceArray
from tests.gpu.promises import *  # noqa: F403
from tests.support.cli import python
from tests.support.policies import stored


class OnCuda(DeviceArray):
    def __array__(self, *_, **__):
        raise TypeError("It is on a device.")


def test_other_devices_refuse_device_arrays(webgpu):
    for policy in (webgpu("gaussian"), rlserve.load(stored("gaussian"))):
        with pytest.raises(rlserve.InputError, match=r"is on cuda:0\. Move it to the CPU"):
            policy.group(2).act(OnCuda(Borrowed(256, (2, 4), "float32", None, None), 0))
    with pytest.raises(rlserve.DeviceError, match="Leave on_device out"):
        webgpu("gaussian").group(2).act(np.ones((2, 4)), on_device=True)


def test_daemon_threads_that_are_acting_at_exit_do_not_abort_the_process(webgpu):
    out = python(f"""
import threading, rlserve
policy, started = rlserve.load({str(stored("gaussian"))!r}, device="webgpu"), threading.Barrier(4)
def play(agent):
    started.wait()
    while True:
        agent.act([0, 0, 1, 1])
for _ in range(3):
    threading.Thread(target=play, args=[policy.agent()], daemon=True).start()
started.wait()
print([policy.decide([0, 0, 1, 1], id=id).id for id in range(9)][-1])
""")
    assert out == "8\n"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="It needs fork.")
def test_a_forked_child_is_refused_and_a_late_thread_is_served(webgpu):
    code = f"""
import os, threading, time, rlserve
agent = rlserve.load({str(stored("gaussian"))!r}, device="webgpu").agent()
if not os.fork():
    try:
        agent.act([0, 0, 1, 1])
    except rlserve.DeviceError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
threading.Thread(target=lambda: (threading.main_thread().join(), print(agent.act([0, 0, 1, 1]).t))).start()
"""
    refusal, t = python(code).splitlines()
    assert ("'spawn'" in refusal, t) == (True, "0")
