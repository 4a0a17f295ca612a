"""onnxruntime on the CPU: the reference, and the general route for what the compiler lacks."""
