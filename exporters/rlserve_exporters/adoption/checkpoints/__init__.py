"""Rebuilds a trainer's network from the weights in its checkpoint. No code is run, and PyTorch is not needed.

`pickles.py` and `tensors.py` read the files, `network.py` writes the layers as ONNX, and each trainer has a module.
"""
