"""Runs a graph on onnxruntime, and on every build of the native kernels that this machine can run or emulate."""

import functools
import platform
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime as ort

import rlserve_runtime.engines.native
from rlserve_runtime.compiler.pipeline import Compiler
from rlserve_runtime.compiler.targets.bytecode import Plan
from rlserve_runtime.format import noise
from rlserve_runtime.format.manifest import MASK, OBSERVATION
from rlserve_runtime.format.nesting import layout_of, unpack
from rlserve_runtime.format.policy_file import read_policy_file
from tests.support.needs import need
from tests.support.policies import random_inputs

try:
    from rlserve_runtime.engines.native import _core, engine
except ImportError:
    _core = engine = None

SOURCES = Path(rlserve_runtime.engines.native.__file__).parent / "c"
DRIVER = Path(__file__).parents[1] / "runtime/native/driver.c"

# The kernels' name, the compiler and the emulator. "16-lanes" is AVX-512's shapes with portable arithmetic.
_BUILT = {
    "emulated-neon": ("neon", ["aarch64-linux-gnu-gcc", "-O2", "-static"], ["qemu-aarch64"]),
    "16-lanes": ("portable", ["cc", "-O0", "-DWIDEST_SHAPES", "-Wno-psabi"], []),
}
HERE = _core.instruction_sets() if _core else ("portable",)
BUILDS = [*HERE, *(_BUILT if platform.machine() == "x86_64" else ())]


def need_extension():
    need(_core, "the native extension is not built; install rlserve where there is a C compiler")


def on_onnxruntime(model, feed):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    values = session.run(None, {each.name: feed[each.name] for each in session.get_inputs()})
    return {each.name: value for each, value in zip(session.get_outputs(), values, strict=True) if value.ndim}


def on_native(model, feed, build=HERE[0], *, manifest=None, threads=1, weights="float32"):
    need_extension()
    compiler = Compiler(model, manifest, weights)
    opened = engine.NativeEngine(compiler, threads, build if build in HERE else "")
    rows = len(next(iter(feed.values())))
    outputs = {name: np.zeros((rows, *kind.shape), kind.dtype) for name, kind in opened.outputs.items()}
    if build in HERE:
        opened.prepare({}, list(outputs)).bind(feed | outputs)()
        return outputs
    plan = Plan(compiler.graph({}, list(outputs)))
    encoded, (kernels, _, emulator) = plan.encode(), _BUILT[build]
    data = b"".join([encoded, *plan.constants, *(feed[port.name].astype(np.float32).tobytes() for port in plan.inputs)])
    command = [*emulator, _driver(build), kernels, str(len(encoded)), str(rows)]
    flat = np.frombuffer(subprocess.run(command, input=data, capture_output=True, check=True).stdout, np.float32)
    for array in (outputs[port.name] for port in plan.outputs):
        array.flat, flat = flat[: array.size], flat[array.size :]
    return outputs


def assert_agree(actual, expected):
    """Within 1e-5, relative to the size of a row's values where that is above 1."""
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        scale = np.abs(values).reshape(len(values), -1).max(axis=1, initial=1).reshape(-1, *[1] * (values.ndim - 1))
        assert actual[name].dtype == values.dtype
        np.testing.assert_allclose(actual[name] / scale, values / scale, rtol=0, atol=1e-5, err_msg=name)


def on_both(path, build):
    """A policy's whole graph on `build` and on onnxruntime, for 61 rows of random inputs of every kind."""
    file, rng, rows = read_policy_file(path), np.random.default_rng(0), 61
    manifest = file.manifest
    obs, masks = random_inputs(manifest, rng, rows)
    feed = {name: rng.uniform(-1, 1, (rows, *kind.shape)) for name, kind in manifest.inputs.items()}
    for position, values in unpack(layout_of(manifest.observations), obs, "obs"):
        feed[OBSERVATION + manifest.observations[position].tensor] = values
    feed |= {MASK + action.tensor: masks[action.name] for action in manifest.actions if action.sizes}
    feed |= {name: rng.choice([0, 0.5, 1], rows) for name in manifest.sampling}
    feed["noise"] = noise.uniforms(noise.agent_keys(0, range(rows)), np.zeros(rows, np.int64), manifest.noise)
    feed = {name: feed[name].astype(kind.dtype) for name, kind in manifest.inputs.items()}
    return on_native(file.content, feed, build, manifest=manifest), on_onnxruntime(file.content, feed)


_FOLDER = tempfile.TemporaryDirectory()


@functools.cache
def _driver(build):
    _, compiler, emulator = _BUILT[build]
    for program in (compiler[0], *emulator):
        need(shutil.which(program), f"{program} is not installed")
    out = Path(_FOLDER.name, build)
    sources = [SOURCES / name for name in ("plan.c", "ports.c", "run.c")] + sorted(SOURCES.glob("kernels_*.c"))
    flags = [
        "-ffp-contract=off",
        "-fno-math-errno",
        "-pthread",
        f"-I{SOURCES}",
        f"-I{SOURCES.parents[2]}/compiler/kernels",
    ]
    subprocess.run([*compiler, *flags, DRIVER, *sources, "-lm", "-o", out], check=True)
    return out
