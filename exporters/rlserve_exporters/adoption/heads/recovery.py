"""Points each of a spec's actions at its distribution's parameters, where the graph goes on past them."""

import dataclasses

from rlserve_exporters.adoption.analyse.probe import Probe
from rlserve_exporters.adoption.heads import discrete, gaussian
from rlserve_exporters.adoption.heads.recovered import Recovered
from rlserve_runtime.format.spec import ActionSpec, Spec


def recover_actions(probe: Probe, spec: Spec) -> tuple[Spec, dict[int, Recovered]]:
    """The spec with its actions redirected, and what was recovered for each action's position."""
    sources = [each.source for each in spec.actions]
    fed_back = {each.feedback for each in spec.observations}
    found = {
        position: recovered
        for position, each in enumerate(spec.actions)
        if sources.count(each.source) == 1 and (recovered := recover(probe, each, (each.name or "action") in fed_back))
    }
    actions = tuple(found[i].spec if i in found else each for i, each in enumerate(spec.actions))
    defaults = spec.defaults
    if defaults.temperature is None and all(i in found and not found[i].sampled for i in range(len(actions))):
        defaults = dataclasses.replace(defaults, temperature=0.0)  # The original never explores, unless asked.
    return dataclasses.replace(spec, actions=actions, defaults=defaults), found


def recover(probe: Probe, action: ActionSpec, fed_back: bool = False) -> Recovered | None:
    """None if the action's source holds parameters already, or nothing that can be traced."""
    source = action.source or ""
    if recovered := discrete.from_index(probe, action, source):
        return recovered
    if probe.is_random(source):
        return gaussian.from_sample(probe, action, source, fed_back)
    return discrete.from_scores(probe, action, source) if action.sizes else gaussian.from_mode(probe, action, source)
