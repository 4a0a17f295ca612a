"""The fused engine: the compiler's CUDA target, built by NVRTC and launched through the driver."""
