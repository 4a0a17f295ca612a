"""Runs this folder's tests twice: on the native engine, and on onnxruntime as an install without the extension does."""

import functools
import sys
from pathlib import Path

import pytest

import rlserve
from tests.support.native import need_extension


def pytest_generate_tests(metafunc):
    if metafunc.definition.path.parent == Path(__file__).parent and "exported" in metafunc.fixturenames:
        metafunc.parametrize("engine", ["native", "onnxruntime"], indirect=True, ids="{}-engine".format)


@pytest.fixture(autouse=True)
def engine(request, monkeypatch):
    """The one that `engine="auto"` takes."""
    name = getattr(request, "param", None)
    if name == "native":
        need_extension()
    elif name == "onnxruntime":
        monkeypatch.setitem(sys.modules, "rlserve_runtime.engines.native.engine", None)
    return name


@pytest.fixture
def loaded(exported, engine):
    return lambda name, format="onnx": _load(exported(name, format), engine if format == "onnx" else None)


@functools.cache
def _load(path, engine):
    return rlserve.load(path, engine=engine or "auto")
