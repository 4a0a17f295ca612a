"""The sampler that ships in an ONNX policy."""
