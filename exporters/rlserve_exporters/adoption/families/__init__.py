"""Step 3: recognises the tool that wrote a graph, from the graph alone. Each tool has a module."""

from rlserve_exporters.adoption.analyse import input_roles
from rlserve_exporters.adoption.analyse.probe import Probe
from rlserve_exporters.adoption.families import godot, mjlab, mlagents, playground, rsl_rl
from rlserve_exporters.adoption.original import Family
from rlserve_runtime.format.spec import Spec


def recognise(probe: Probe) -> Family:
    """Returns the graph's family. If no tool is recognised, the result holds only what tracing finds."""
    for attempt in (mlagents.recognise, mjlab.recognise, rsl_rl.recognise, playground.recognise, godot.recognise):
        if family := attempt(probe):
            return family
    idle = dict.fromkeys(input_roles.idle_inputs(probe), 0.0)
    return Family(title=None, spec=Spec(state=input_roles.recurrent_state(probe), constants=idle))
