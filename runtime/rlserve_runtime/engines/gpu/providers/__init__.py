"""onnxruntime's GPU providers: WebGPU, and CUDA for graphs that the compiler does not support."""
