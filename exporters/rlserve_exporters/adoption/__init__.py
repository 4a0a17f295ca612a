"""Converts a policy that another tool wrote into an rlserve policy.

`pipeline.py` runs the steps in this order: `read/`, `analyse/`, `families/`, `configs/`, `spec/`, `heads/` and
`rebatch/`. It then verifies the result against `oracle.py`. Only the readers of SavedModels and PyTorch modules need
those frameworks.
"""
