"""What adoption needs to know about a robot: its joints, in order, with their ranges."""

from collections.abc import Sequence
from dataclasses import dataclass

from rlserve_runtime.errors import InputError
from rlserve_runtime.support.messages import suggest


@dataclass(frozen=True)
class Joint:
    """A hinge or a slider.

    Attributes:
        low, high: Its range, which is infinite if it has none.
        links: The names of the links from the base to the one that it moves.
    """

    name: str
    low: float
    high: float
    unit: str
    links: tuple[str, ...]
    is_driven: bool


@dataclass(frozen=True)
class Robot:
    """`name` is the model's name in messages. The driven joints come first."""

    name: str
    joints: tuple[Joint, ...]

    @property
    def driven(self) -> tuple[str, ...]:
        return tuple(joint.name for joint in self.joints if joint.is_driven)

    def named(self, names: Sequence[str]) -> list[Joint]:
        joints = {joint.name: joint for joint in self.joints}
        for name in names:
            if name not in joints:
                raise InputError(f"The policy has the joint {name!r}, which {self.name} lacks. {suggest(name, joints)}")
        return [joints[name] for name in names]
