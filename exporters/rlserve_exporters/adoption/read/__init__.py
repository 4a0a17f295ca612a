"""Step 1: reads the original, whatever its kind, as one ONNX model."""
