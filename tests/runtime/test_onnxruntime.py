"""What the engine relies on in onnxruntime, which a new release could change without an error."""

import gc
import inspect
import re
import weakref
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as library
from packaging.version import Version

from rlserve_runtime.engines.onnxruntime import engine as engine
from tests.support.originals import graph


@pytest.mark.skipif(Version(ort.__version__) < Version("1.32"), reason="Older releases lack some of the keys.")
def test_the_library_knows_each_config_key():
    """It takes any key, and passes over those that it does not know."""
    keys = re.findall(r'config_entry\("(.+?)"', inspect.getsource(engine))
    binary = Path(library.__file__).read_bytes()
    assert keys
    assert [key for key in keys if key.encode() not in binary] == []


def test_a_binding_reads_later_writes_and_keeps_its_arrays_alive():
    model = graph("g (float[B,4] x) => (float[B,4] y) { y = Identity(x) }")
    x, y = np.zeros((2, 4), np.float32), np.zeros((2, 4), np.float32)
    run = engine.OnnxRuntimeEngine(model.SerializeToString(), 1).prepare({}, ["y"]).bind({"x": x, "y": y})
    x[...] = 3
    alive = weakref.ref(x)
    del x
    gc.collect()
    assert alive() is not None
    run()
    assert (y == 3).all()
