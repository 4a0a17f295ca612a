"""Turns a policy that another tool wrote into one of ours. `pipeline.py` tells the story from top to bottom.

Only `saved_model.py` needs TensorFlow, and only `torch_module.py` needs PyTorch.
"""
