"""Converts a policy that another tool wrote into an rlserve policy.

`pipeline.py` runs the steps in this order: `read/`, `analyse/`, `families/`, `configs/`, `spec/`, `heads/` and
`rebatch/`. It then verifies the result against `oracle.py`. `checkpoints/` rebuilds a network from bare
weights, for `read/`. Only the readers of TensorFlow's files and PyTorch's modules need those frameworks.
"""
