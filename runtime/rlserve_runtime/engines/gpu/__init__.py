"""Policies on a GPU: one engine over onnxruntime's providers. Only `cuda` and `webgpu` know which one it is."""
