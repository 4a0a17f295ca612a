import itertools

import onnx
import pytest

import rlserve


@pytest.fixture
def adopt(tmp_path):
    """Adopts a model, or an `onnx.ModelProto`. Gives the loaded policy and the adoption."""
    numbers = itertools.count()

    def run(model, spec=None, **options):
        source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
        adoption = rlserve.adopt(source, tmp_path / f"adopted{next(numbers)}.onnx", spec, **options)
        return rlserve.load(adoption), adoption

    return run
