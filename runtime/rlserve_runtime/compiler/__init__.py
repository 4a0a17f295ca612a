"""The native engine: a policy's graph as a flat plan of row-wise steps, run by a small C extension.

Rows never influence one another, so the graph is lowered for a batch of one. Every shape is then a constant,
and an op that only moves data moves the *numbers* of cells, with numpy, at no cost to the plan.

    lowering.py   walks the graph, with the ops in layout_ops.py, maths_ops.py and recurrent_ops.py
    values.py     what those are written in: operations on tensors that emit steps, or fold constants
    plan.py       collects the steps, fuses and places them, and encodes them for c/plan.h
    engine.py     the Engine, whose plans also carry the checks of guards.py
    stepper.py    keeps agents' state, and makes one C call for each `act`, wired up by ties.py
"""


class UnsupportedError(Exception):
    """The native engine cannot run this graph. The message is a clause that says why."""
