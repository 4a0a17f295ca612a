"""The trainer. `train.py` is the entry point, `loop.py` is the run loop, and `algorithms/` has the algorithms."""
