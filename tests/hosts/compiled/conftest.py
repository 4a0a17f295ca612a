import functools

import pytest

import rlserve
from tests.hosts.compiled.in_c import InC
from tests.support.needs import need_programs


@pytest.fixture(scope="session")
def in_c(policy_at, tmp_path_factory):
    need_programs("gcc")
    return functools.cache(lambda name: InC(policy_at(name), tmp_path_factory.mktemp("c")))


@pytest.fixture(scope="session")
def as_wasm(policy_at, tmp_path_factory):
    @functools.cache
    def path(name):
        return rlserve.compile(policy_at(name), tmp_path_factory.mktemp("wasm"), target="wasm").files[0]

    return path
