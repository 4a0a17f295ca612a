"""Redirects each action of a spec to its distribution's parameters, if the graph's output comes after them."""

import dataclasses

from rlserve_exporters.adoption.analyse.probe import Probe
from rlserve_exporters.adoption.heads import bernoulli, discrete, gaussian
from rlserve_exporters.adoption.heads.recovered import Recovered
from rlserve_exporters.adoption.heads.units import with_implied_bounds
from rlserve_runtime.format.spec import ActionSpec, Spec


def recover_actions(probe: Probe, spec: Spec) -> tuple[Spec, dict[int, Recovered]]:
    """Returns the spec with its actions redirected, and what was recovered, keyed by the action's position."""
    sources = [each.source for each in spec.actions]
    fed_back = {each.feedback for each in spec.observations}
    found = {
        position: recovered
        for position, each in enumerate(spec.actions)
        if sources.count(each.source) == 1 and (recovered := recover(probe, each, (each.name or "action") in fed_back))
    }
    actions = tuple(found[i].spec if i in found else each for i, each in enumerate(spec.actions))
    actions = tuple(with_implied_bounds(probe, x) if sources.count(x.source) == 1 else x for x in actions)
    defaults = spec.defaults
    if defaults.temperature is None and all(i in found and not found[i].sampled for i in range(len(actions))):
        # The original never samples, so by default the policy does not either.
        defaults = dataclasses.replace(defaults, temperature=0.0)
    return dataclasses.replace(spec, actions=actions, defaults=defaults), found


def recover(probe: Probe, action: ActionSpec, fed_back: bool = False) -> Recovered | None:
    """Traces an action back to its parameters. Returns None if its source already holds them, or tracing fails."""
    source = action.source or ""
    if action.distribution == "implicit":
        return None
    if recovered := discrete.from_index(probe, action, source) or bernoulli.from_comparison(probe, action, source):
        return recovered
    if probe.is_random(source):
        return gaussian.from_sample(probe, action, source, fed_back) or _as_implicit(probe, action, source)
    if action.sizes:
        return None if action.binary else discrete.from_scores(probe, action, source)
    return gaussian.from_mode(probe, action, source, fed_back)


def _as_implicit(probe: Probe, action: ActionSpec, source: str) -> Recovered | None:
    """An output that depends on normal noise in any other way than a Gaussian's is a sample with no known density."""
    kinds = {probe.draws[name] for name in probe.origins(source) & probe.draws.keys()}
    if action.sizes or action.distribution or kinds != {"normal"}:
        return None
    change = f"{source!r} depends on normal noise, but is not a Gaussian draw, so its distribution is implicit."
    return Recovered(dataclasses.replace(action, distribution="implicit"), change, sampled=True)
