import functools

import pytest

import rlserve


@pytest.fixture(scope="session")
def exported(freshly_exported):
    """These tests are of the exporter itself, so they use no stored file."""
    return freshly_exported


@pytest.fixture(scope="session")
def loaded(exported):
    return functools.cache(lambda name, format="onnx": rlserve.load(exported(name, format)))
