"""Reads an ONNX graph, op by op."""
