"""Which ops onnxruntime's GPU providers can run, for a forecast on a machine that has neither.

Loading a policy does not use these lists: the provider itself then decides where each op runs.
"""

import contextlib
from typing import Literal

from rlserve_runtime.compiler import UnsupportedError
from rlserve_runtime.compiler.targets.cuda import launches_for
from rlserve_runtime.format import onnx_proto
from rlserve_runtime.format.policy_file import read_policy_file

# Measured on onnxruntime 1.32, for float32 at opset 18. Constant, Dropout and Identity are gone before placement.
_ON_BOTH = """Abs Add And ArgMax ArgMin AveragePool BatchNormalization Cast Ceil Clip Concat Constant Conv ConvTranspose
Cos CumSum Div Dropout Einsum Elu Equal Erf Exp Expand Flatten Floor GRU Gather GatherElements GatherND Gemm
GlobalAveragePool GlobalMaxPool Greater GreaterOrEqual HardSigmoid HardSwish Identity InstanceNormalization LSTM
LayerNormalization LeakyRelu Less LessOrEqual Log LpNormalization MatMul Max MaxPool Min Mish Mul Neg Not PRelu Pad Pow
Reciprocal ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
ReduceSumSquare Relu Reshape Resize ScatterND Sigmoid Sin Slice Softmax Softplus Split Sqrt Squeeze Sub Tanh
ThresholdedRelu Tile TopK Transpose Trilu Unsqueeze Where"""
_ON_ONE = {
    "cuda": "ConstantOfShape IsInf IsNaN LogSoftmax Mod OneHot Or RNN Round Selu Sign Softsign Sum Xor",
    "webgpu": "Acos Acosh Asin Asinh Atan Atanh Cosh GroupNormalization Sinh Tan",
}


def ops_off_device(data: bytes, kind: Literal["cuda", "webgpu"]) -> list[str]:
    """Returns the model's ops that are not known to run on that kind of GPU. Arithmetic on a `Shape` stays on CPU."""
    nodes = onnx_proto.Model.FromString(data).graph.node
    return sorted({node.op_type for node in nodes} - {*_ON_BOTH.split(), *_ON_ONE[kind].split()})


def forecast(data: bytes) -> dict[str, list[str]]:
    """Returns the unsupported ops for each kind of GPU. CUDA has none if rlserve's compiler accepts the policy."""
    off = {"cuda": ops_off_device(data, "cuda"), "webgpu": ops_off_device(data, "webgpu")}
    with contextlib.suppress(UnsupportedError):
        if off["cuda"] and launches_for(data, read_policy_file(data).manifest):
            off["cuda"] = []
    return off
