"""What a trainer's config says about a policy, whatever its format."""

import dataclasses
import math
from dataclasses import dataclass

from rlserve_runtime.format.processing import ENCODER
from rlserve_runtime.format.spec import ObservationSpec, Spec


@dataclass(frozen=True)
class Config:
    """A config as a spec, which names none of the network's tensors.

    Attributes:
        title: The format's display name.
        trainer: The trainer's name in the manifest.
        notes: What the config cannot tell, and what was assumed in its place.
    """

    title: str
    trainer: str
    spec: Spec
    notes: tuple[str, ...] = ()

    def spec_for(self, source: str, width: int | None = None) -> Spec:
        """Returns the spec for a network's input. A single term of unknown size gets the columns that are left."""
        entries = [dataclasses.replace(each, source=each.source or source) for each in self.spec.observations]
        fed = [each for each in entries if not each.indirect and each.source != ENCODER]
        unknown = [each for each in fed if each.shape is None]
        left = (width or 0) - sum(math.prod(each.shape) * (each.history or 1) for each in fed if each.shape)

        def sized(entry: ObservationSpec) -> ObservationSpec:
            size, rest = divmod(left, entry.history or 1)
            return dataclasses.replace(entry, shape=(size,)) if unknown == [entry] and size > 0 and not rest else entry

        return dataclasses.replace(self.spec, observations=tuple(map(sized, entries)))
