"""The JavaScript and C++ hosts, against Python. `make test-hosts` runs these; `make test` does not."""

import functools
import json
import os
import shutil

import pytest

from rlserve.vectors import write_vectors
from tests.hosts import build
from tests.support.cli import ROOT
from tests.support.corpus import path_of
from tests.support.needs import need


@pytest.fixture(scope="session")
def policy_at():
    return lambda name: path_of("mlagents/v3_hybrid_lstm.onnx" if name == "ml-agents" else name)


@pytest.fixture(scope="session")
def vectors_of(policy_at, tmp_path_factory):
    @functools.cache
    def cases(name, steps):
        paths = write_vectors(policy_at(name), tmp_path_factory.mktemp("vectors"), steps=steps, seed=0)
        return {path.stem: path.read_text() for path in paths}

    return lambda name, steps, case="default": json.loads(cases(name, steps)[case])


@pytest.fixture(scope="session")
def cmake():
    need(shutil.which("cmake") and build.ONNXRUNTIME.exists(), "Run .ci/host-tools to install what C++ needs.")


@pytest.fixture(scope="session")
def driver(cmake, tmp_path_factory):
    """Built as a game would build it, and with the sanitizers."""
    flags = "-O1 -ffast-math -fsanitize=address,undefined -fno-sanitize-recover=all"
    folder = tmp_path_factory.mktemp("cpp")
    return build.build_against_the_installed_package(ROOT / "runtime/cpp/test", folder, flags) / "driver"


@pytest.fixture(scope="session")
def node():
    need(shutil.which("node") and (build.JS / "dist").exists(), "Install Node, and run `npm ci` in runtime/js.")
    return functools.partial(build.in_javascript, "node")


@pytest.fixture
def host(request):
    """Plays `(policy, vectors)` pairs. Each gives a list with a result for each step, or an error."""
    if request.param == "c++":
        driver = request.getfixturevalue("driver")
        return lambda *jobs: [build.in_cpp(driver, "play", *job) for job in jobs]
    request.getfixturevalue("node")
    if request.param == "chromium":
        need(shutil.which(os.environ.get("CHROMIUM", "/usr/bin/chromium")), "Install Chromium, or set CHROMIUM.")

    def play(*jobs):
        played = build.in_javascript(request.param, *({"policy": path, "vectors": each} for path, each in jobs))
        return [each.get("results", each) for each in played]

    return play
