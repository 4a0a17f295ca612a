"""Every kind of policy acts on WebGPU as on the CPU."""

import pytest

from tests.gpu.parity import compare
from tests.support.policies import every_kind, stored

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", every_kind())
def test_200_steps_match_the_cpu(webgpu, name):
    parity = compare(stored(name), webgpu(name))
    assert parity.holds, parity


def test_the_comparison_can_fail(webgpu):
    parity = compare(stored("recurrent"), webgpu("retrained"), steps=5)
    assert min(parity.action_gap, parity.state_gap) > 0.01
    assert parity.wrong_choices
