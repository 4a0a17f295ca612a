"""Builds policies as ONNX graphs, whichever framework the network came from. Needs no TensorFlow."""
