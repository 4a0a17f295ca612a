import onnx

# Measured to have kernels on both the WebGPU and the CUDA provider of onnxruntime 1.32.
GPU_OPS = """Add And ArgMax Cast Clip Concat Conv Cos CumSum Div Elu Equal Erf Exp Expand Gather GatherElements Gemm
Greater Less Log MatMul Max Min Mul Neg Not ReduceMax ReduceMean ReduceSum Relu Reshape Sigmoid Slice Softmax Softplus
Split Sqrt Squeeze Sub Tanh Transpose Unsqueeze Where"""
VIEW_OPS = {"Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten"}


def assert_fit_for_a_gpu(path):
    model = onnx.load(path)
    onnx.checker.check_model(model, full_check=True)
    outputs = {value.name for value in model.graph.output}
    assert ([(o.domain, o.version) for o in model.opset_import], model.ir_version) == ([("", 18)], 10)
    assert {node.op_type for node in model.graph.node} - set(GPU_OPS.split()) == set()
    assert {node.op_type for node in model.graph.node if outputs & set(node.output)} & VIEW_OPS == set()
    assert onnx.TensorProto.DOUBLE not in {tensor.data_type for tensor in model.graph.initializer}
