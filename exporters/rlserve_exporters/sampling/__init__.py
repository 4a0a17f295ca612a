"""The sampling rule in ONNX, TensorFlow and numpy. The three share no arithmetic, so they check one another."""
