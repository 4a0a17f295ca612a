"""Other libraries' arrays in host memory. tests/cuda has those on a device."""

import importlib.util

import pytest

from tests.support.cli import python
from tests.support.needs import need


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


def test_pytorchs_table_of_c_functions_is_read_as_its_dlpack_method_is():
    need(importlib.util.find_spec("torch"), "Install torch.")
    code = """
import torch
from rlserve_runtime.support import dlpack
exchange = dlpack.exchange_of(torch.Tensor)
whole = torch.arange(24.0).reshape(4, 6)
assert exchange.borrow("", whole, 0) is None and exchange.borrow("", whole.to_sparse(), 0) is None
dlpack.CUDA = dlpack.CPU
for tensor in (whole, whole[1:], whole.T, whole[:, ::2], whole > 3, whole.double(), whole[2, 3]):
    ours, theirs = exchange.borrow("", tensor, 0), dlpack.borrow("", tensor)
    ours.owner = theirs.owner = None
    assert ours == theirs and ours.address == tensor.data_ptr()
    locate = exchange.locator(tensor)
    assert (locate(tensor), locate(tensor[None]), locate(tensor.to(torch.int32)), locate(0)) == (ours.address, 0, 0, 0)
locate, other = exchange.locator(whole), whole.clone()
assert (locate(other), locate(other.T.contiguous().T), locate(other._neg_view())) == (other.data_ptr(), 0, 0)
print(exchange.current_stream(0))
"""
    assert python(code) == "1\n"
