"""The trainer. `start.py` is the way in, `loop.py` is the run loop, and each algorithm has a file."""
