"""A device is used wholly or not at all, and what is in the way is named."""

import contextlib
import ctypes.util
import importlib.util
import json
import os

import onnxruntime as ort
import pytest

import rlserve
from rlserve_exporters.adoption import gpu_ops
from rlserve_runtime.engines.gpu import discovery
from rlserve_runtime.engines.gpu.providers import vulkan
from rlserve_runtime.engines.gpu.providers.sessions import strict_session
from rlserve_runtime.engines.gpu.providers.webgpu import ALLOW_SOFTWARE, WebGpu
from tests.support.cli import python
from tests.support.graphs import with_op
from tests.support.needs import need
from tests.support.originals import graph
from tests.support.policies import stored

without_cuda = pytest.mark.skipif(bool(ctypes.util.find_library("cuda")), reason="NVIDIA's driver is installed.")


@without_cuda
@pytest.mark.parametrize("engine", ["auto", "fused", "onnxruntime"])
def test_cuda_without_a_driver_fails_before_any_session_opens(monkeypatch, engine):
    need(importlib.util.find_spec("cuda"), "Install the [cuda] extra.")
    monkeypatch.delattr(ort, "InferenceSession")
    with pytest.raises(
        rlserve.DeviceError, match=r"'cuda:0' is not available\. NVIDIA's driver \(libcuda\) is missing"
    ):
        rlserve.load(stored("gaussian"), device="cuda", engine=engine)


def test_cuda_without_its_extra_names_it():
    code = "import sys, rlserve.cli; sys.modules['cuda'] = None; rlserve.cli.main(['devices'])"
    assert "pip install '.[cuda]'" in python(code).splitlines()[2]


@pytest.mark.parametrize("device", ["gpu", "CUDA", "cuda:", "cuda:-1", "cuda:01", "webgpu:0", "", None, 0])
def test_an_unknown_device_is_refused(device):
    with pytest.raises(rlserve.DeviceError, match="does not name one device"):
        rlserve.load(stored("gaussian"), device=device)


@pytest.mark.parametrize("verify", [True, False])
def test_an_op_without_a_kernel_is_named(webgpu, tmp_path, verify):
    path = with_op("LogSoftmax", tmp_path / "policy.onnx")
    with pytest.raises(rlserve.DeviceError, match="would leave LogSoftmax on the CPU"):
        rlserve.load(path, device="webgpu", verify=verify)
    assert [gpu_ops.ops_off_device(path.read_bytes(), kind) for kind in ("cuda", "webgpu")] == [[], ["LogSoftmax"]]


@pytest.mark.parametrize(
    "node",
    [
        *(f"{op}(x)" for op in ("Mish", "HardSwish", "GlobalAveragePool", "Atan", "Celu", "Softsign")),
        "AveragePool<kernel_shape=[2, 2]>(x)",
        "BatchNormalization(x, c, c, c, c)",
        "InstanceNormalization(x, c, c)",
    ],
)
def test_the_forecast_is_what_the_provider_does(webgpu, node):
    data = graph(f"g (float[B,3,4,4] x) => (float[B,3,H,W] y) {{ y = {node} }}", 18, c=(3,)).SerializeToString()
    expected = gpu_ops.ops_off_device(data, "webgpu")
    with pytest.raises(rlserve.DeviceError, match=f"leave {expected[0]} on") if expected else contextlib.nullcontext():
        strict_session(discovery.open_provider("webgpu"), "It", data)


@without_cuda
def test_auto_takes_hardware_that_runs_the_policy_and_never_software(webgpu, monkeypatch, tmp_path):
    monkeypatch.setattr(discovery.open_provider("webgpu"), "software", True)
    assert rlserve.load(stored("gaussian"), device="auto").device == "cpu"
    monkeypatch.setattr(discovery.open_provider("webgpu"), "software", False)
    assert rlserve.load(stored("gaussian"), device="auto").device == "webgpu"
    assert rlserve.load(with_op("LogSoftmax", tmp_path / "policy.onnx"), device="auto").device == "cpu"


def test_a_software_adapter_is_known_for_one_and_must_be_asked_for(webgpu, monkeypatch):
    if ALLOW_SOFTWARE not in os.environ:
        pytest.skip("This machine has a GPU.")
    assert [(each.name[:8], each.software) for each in vulkan.adapters()] == [("llvmpipe", True)]
    monkeypatch.delenv(ALLOW_SOFTWARE)
    with pytest.raises(rlserve.DeviceError, match=r"only llvmpipe.*runs on the CPU"):
        WebGpu()
    monkeypatch.setenv("VK_DRIVER_FILES", "absent.json")
    with pytest.raises(rlserve.DeviceError, match="Vulkan finds no adapter"):
        WebGpu()


def test_a_missing_plugin_is_named():
    code = "import sys, rlserve.cli; sys.modules['onnxruntime_ep_webgpu'] = None; rlserve.cli.main(['devices'])"
    assert "pip install '.[webgpu]'" in python(code).splitlines()[-1]


@without_cuda
def test_devices_says_what_is_usable_and_why_the_rest_is_not(webgpu, cli, tmp_path, monkeypatch):
    shown = json.loads(cli("devices", "--json").out)
    assert [(each["device"], each["usable"]) for each in shown["devices"]] == [
        ("cpu", True), ("cuda:0", False), ("webgpu", True),
    ]  # fmt: skip
    assert ("NVIDIA's" in shown["devices"][1]["detail"], shown["warnings"]) == (True, [])

    (tmp_path / "onnxruntime_gpu-1.32.0.dist-info").mkdir()
    (tmp_path / "onnxruntime_gpu-1.32.0.dist-info/METADATA").write_text("Name: onnxruntime-gpu\nVersion: 1.32.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert "warning: onnxruntime and onnxruntime-gpu are installed over each other" in cli("devices").out
    with pytest.raises(rlserve.DeviceError, match="installed over each other"):
        discovery.open_provider("cuda:0")


@without_cuda
def test_check_says_whether_a_file_runs_on_a_device(webgpu, cli, tmp_path):
    passed = cli("check", stored("recurrent"), "--device", "webgpu")
    assert (passed.status, "on webgpu" in passed.out) == (0, True)
    failed = cli("check", with_op("LogSoftmax", tmp_path / "policy.onnx"), "--device", "webgpu")
    assert (failed.status, "DEVICE_UNSUPPORTED" in failed.out, "LogSoftmax" in failed.out) == (1, True, True)
    assert cli("check", stored("recurrent"), "--device", "cuda").status == 2


def test_a_saved_model_is_as_strict(exported, monkeypatch):
    import tensorflow as tf

    if tf.config.list_logical_devices("GPU"):
        pytest.skip("This machine has a GPU.")
    path = exported("gaussian", "savedmodel")
    for device, message in (("cuda", "TensorFlow sees 0 GPUs"), ("webgpu", "Export the policy as ONNX")):
        with pytest.raises(rlserve.DeviceError, match=message):
            rlserve.load(path, device=device)
    assert rlserve.load(path, device="auto").device == "cpu"

    from rlserve_runtime.engines.tensorflow import engine

    # Told of a GPU that takes no op, TensorFlow by itself would run all of them on the CPU.
    monkeypatch.setattr(engine, "_gpu_named", lambda device: "/GPU:0")
    with pytest.raises(rlserve.DeviceError, match="cannot run wholly on /GPU:0"):
        rlserve.load(path, device="cuda", verify=False)
    assert tf.config.get_soft_device_placement()
    assert tf.config.experimental.tensor_float_32_execution_enabled()


@pytest.mark.parametrize("name", ["beta", "recurrent"])
def test_tensorflow_has_a_gpu_kernel_for_every_op_of_a_saved_model(exported, name):
    import tensorflow as tf
    from tensorflow.python.framework.kernels import get_registered_kernels_for_op

    def fits(node, kernel):
        wanted = [(node.attr[each.name].type, each.allowed_values.list.type) for each in kernel.constraint]
        return kernel.device_type in ("GPU", "DEFAULT") and all(kind in (0, *allowed) for kind, allowed in wanted)

    if not tf.test.is_built_with_cuda():
        pytest.skip("This TensorFlow has no GPU kernels.")
    graph = tf.saved_model.load(str(exported(name, "savedmodel"))).signatures["serving_default"].graph.as_graph_def()
    nodes = [*graph.node, *(node for function in graph.library.function for node in function.node_def)]
    assert len(nodes) > 50
    assert [n.op for n in nodes if not any(fits(n, each) for each in get_registered_kernels_for_op(n.op).kernel)] == []
