"""Policies on a GPU, by one of two routes.

    fused/       CUDA, through the compiler: a whole step is one kernel
    providers/   onnxruntime's providers: WebGPU, and CUDA for what the compiler lacks

Both share the modules beside them. Only those that are named for CUDA need the [cuda] extra.
"""
