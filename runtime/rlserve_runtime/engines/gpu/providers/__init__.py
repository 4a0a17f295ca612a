"""onnxruntime's GPU providers: WebGPU, and CUDA for what the compiler lacks."""
