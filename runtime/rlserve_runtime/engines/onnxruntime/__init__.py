"""onnxruntime on the CPU: the reference engine, and the fallback for graphs that the compiler does not support."""
