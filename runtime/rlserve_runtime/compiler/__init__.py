"""Compiles a policy file to code for a complete step. It uses only Python and numpy, and does not run the code.

    policy file -> pruned graph -> from_onnx/ -> tensor graph -> passes/ -> targets/ -> bytecode or CUDA source

Rows never influence one another, so a graph describes one row, and every shape in it is a constant.
Start with ops.py and graph.py. pipeline.py runs the stages in order.
"""


class UnsupportedError(Exception):
    """The compiler does not support this graph. The message is a clause that says why."""
