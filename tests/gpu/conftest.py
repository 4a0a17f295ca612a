import pytest


@pytest.fixture
def gpu(webgpu):
    return webgpu
