"""Builds the spec that is adopted from its layers: the graph's family, the config, the user's spec and the robot."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from rlserve_exporters.adoption.analyse import input_roles
from rlserve_exporters.adoption.analyse.probe import Probe
from rlserve_exporters.adoption.configs.config import Config
from rlserve_exporters.adoption.original import Family
from rlserve_exporters.adoption.robot import Robot
from rlserve_exporters.adoption.spec.fit import fit
from rlserve_exporters.adoption.spec.merge import overlay
from rlserve_exporters.description.signals import named_by_signals
from rlserve_runtime.compatibility.entries import same_value
from rlserve_runtime.errors import InputError
from rlserve_runtime.format.processing import ENCODER
from rlserve_runtime.format.spec import PER_ELEMENT, ActionSpec, Spec
from rlserve_runtime.support.schema import key_of


@dataclass(frozen=True)
class Given:
    """What the user passed, apart from the network.

    Attributes:
        notes: What was found or passed over while reading these.
    """

    spec: Spec | None = None
    config: Config | None = None
    robot: Robot | None = None
    notes: list[str] = field(default_factory=list)

    def over(self, family: Family) -> tuple[Spec, list[str]]:
        """Returns the whole spec, and notes for the user."""
        spec, notes = family.finish(overlay(family.spec, self.spec or Spec()))
        spec, more = fit(spec, self.robot) if self.config or self.robot else (spec, [])
        if self.config and self.spec:
            _require_clear_order(named_by_signals(self.spec), spec)
        if self.config and (replaced := list(_replaced(family.spec, self.spec or Spec()))):
            notes = [*notes, f"The spec overrides the config's {', '.join(replaced)}."]
        return spec, notes + more

    def alone(self, source: str) -> Spec:
        """Returns as much of the spec as is known before there is a graph. `source` is the network's input."""
        return self.over(Family(title=None, spec=self.config.spec_for(source) if self.config else Spec()))[0]

    def describe(self, probe: Probe, family: Family) -> Family:
        """Returns the family with the config's observations and actions in place of its own."""
        config = self.config or (family.as_config(self.robot) if self.robot and family.as_config else None)
        if config is None:
            return family
        source = _main_input(probe, family.spec)
        stated = config.spec_for(source, probe.row_size(source))
        known = family.spec.actions[0] if family.spec.actions else ActionSpec(source=_main_output(probe, family.spec))
        sampler = {key: getattr(known, key) for key in ("source", "distribution", "stddev") if getattr(known, key)}
        spec = dataclasses.replace(
            family.spec,
            observations=(
                *stated.observations,
                *(each for each in family.spec.observations if each.source not in (source, ENCODER)),
            ),
            actions=tuple(dataclasses.replace(each, **sampler) for each in stated.actions),
            history=stated.history,
            control_period=stated.control_period,
            terms=None,
        )
        return Family(
            title=config.title,
            spec=spec,
            source={**family.source, "trainer": config.trainer},
            notes=config.notes,
            typical={key: value for key, value in family.typical.items() if key != source},
        )


def _require_clear_order(user: Spec, whole: Spec) -> None:
    """A config has some lists in the network's order and some in the robot's, so a copied list could be in either."""
    for own, merged in ((user.observations, whole.observations), (user.actions, whole.actions)):
        for entry in own:
            lists = [
                key for key in PER_ELEMENT if isinstance(x := getattr(entry, key, None), tuple) and len(set(x)) > 1
            ]
            same = [each for each in merged if each.name == entry.name or (not entry.name and len(merged) == 1)]
            if lists and not entry.labels and any(each.order or each.model_order for each in same):
                raise InputError(
                    f"The spec's {lists[0]} for {same[0].name!r} could be in the network's order of joints or in the "
                    "robot's. Copy that entry from --print-spec, and change it there, in the order of its labels."
                )


def _replaced(config: Spec, user: Spec) -> Iterator[str]:
    """Yields each key for which a user's spec contradicts the config, as a stale spec would."""
    merged = overlay(config, user)
    pairs: list[tuple[str, Any, Any]] = [("history.", config.history, merged.history)]
    for role in ("observations", "actions"):
        now = {each.name: each.in_callers_order() for each in getattr(merged, role)}
        pairs += [(f"{each.name}.", each.in_callers_order(), now.get(each.name)) for each in getattr(config, role)]
    if config.control_period != merged.control_period:
        yield "control_period"
    for place, before, after in pairs:
        if before and not after:
            yield place[:-1]
        elif before:
            stated = {key: value for key, value in vars(before).items() if value is not None}
            yield from (place + key_of(key) for key, x in stated.items() if not same_value(x, getattr(after, key)))


def _main_input(probe: Probe, spec: Spec) -> str:
    taken = {ENCODER, *spec.constants, *(key for each in spec.state for key in each.source)}
    return _one("input", [name for name in probe.inputs if name not in taken], "obs")


def _main_output(probe: Probe, spec: Spec) -> str:
    taken = {key for each in spec.state for key in each.next}
    return _one("output", [name for name in input_roles.working_outputs(probe) if name not in taken], "actions")


def _one(role: str, names: list[str], usual: str) -> str:
    if len(names) != 1 and usual not in names:
        raise InputError(
            f"The config describes one {role}, but the network has {names}. Describe it in a spec, without the config."
        )
    return usual if usual in names else names[0]
