"""Builds and drives the other hosts. The tests and `benchmarks/hosts.py` both use it."""

import json
import re
import subprocess

from tests.support.cli import ROOT

JS = ROOT / "runtime/js"
ONNXRUNTIME = ROOT / "build/onnxruntime-cpp"


def run(*command, **options):
    done = subprocess.run([str(each) for each in command], capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.MULTILINE | re.DOTALL)


def build_against_the_installed_package(source, folder, flags=""):
    """Installs the CMake package under `folder`, and builds a project that knows only that prefix."""
    prefixes = f"-DCMAKE_PREFIX_PATH={folder / 'prefix'};{ONNXRUNTIME}"
    run("cmake", "-S", ROOT / "runtime/cpp", "-B", folder / "package", prefixes)
    run("cmake", "--install", folder / "package", "--prefix", folder / "prefix")
    run("cmake", "-S", source, "-B", folder / "build", prefixes, f"-DCMAKE_CXX_FLAGS={flags}")
    run("cmake", "--build", folder / "build")
    return folder / "build"


def _as_json(value):
    return value.tolist() if hasattr(value, "tolist") else str(value)


def in_javascript(where, *jobs):
    return json.loads(run("node", JS / "test/driver.js", where, input=json.dumps(jobs, default=_as_json)))


def in_cpp(driver, mode, policy, vectors):
    # onnxruntime keeps some allocations until exit.
    env = {"ASAN_OPTIONS": "detect_leaks=0:alloc_dealloc_mismatch=0", "ORT_DISABLE_TELEMETRY": "1"}
    return json.loads(run(driver, mode, policy, "/dev/stdin", input=json.dumps(vectors), env=env))
