"""Policies on a GPU, with one of two engines.

    fused/       CUDA, through the compiler: a whole step is one kernel
    providers/   onnxruntime's providers: WebGPU, and CUDA for graphs that the compiler does not support

Both use the other modules in this folder. Only those with "cuda" in their name need the [cuda] extra.
"""
