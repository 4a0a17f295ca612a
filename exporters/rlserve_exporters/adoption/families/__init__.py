"""The tools whose files are recognised, a module for each. They are known by their graphs, never by a file's name."""

from rlserve_exporters.adoption import tracing
from rlserve_exporters.adoption.families import godot, mjlab, mlagents, playground, rsl_rl
from rlserve_exporters.adoption.original import Family
from rlserve_exporters.adoption.probe import Probe
from rlserve_runtime.format.spec import Spec


def recognise(probe: Probe) -> Family:
    """For a graph from none of them, it holds what tracing shows."""
    for attempt in (mlagents.recognise, mjlab.recognise, rsl_rl.recognise, playground.recognise, godot.recognise):
        if family := attempt(probe):
            return family
    idle = dict.fromkeys(tracing.idle_inputs(probe), 0.0)
    return Family(title=None, spec=Spec(state=tracing.recurrent_state(probe), constants=idle))
