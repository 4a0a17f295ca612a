"""The result of acting."""

from typing import Any

from rlserve_runtime.arrays import Array


class Decision:
    """What one `act` decided. The arrays are the caller's: no later call overwrites them.

    From a group, `action`, `log_prob`, `extras`, `seed`, `id` and `t` have one row for each acting agent.

    Attributes:
        action: In the environment's structure, dtype, units and bounds.
        log_prob: Of the joint action under the rule in force: mask, temperature and epsilon included.
        extras: The outputs that were asked for, by tensor name.
        policy_id: The manifest id of the policy that decided.
        seed, id, t: The seed, agent id and decision number that gave the noise.
    """

    # A frozen dataclass takes a microsecond to build, which is a tenth of a small policy's decision.
    __slots__ = ("action", "extras", "id", "log_prob", "policy_id", "seed", "t")

    def __init__(
        self, action: Any, log_prob: Any, extras: dict[str, Array], policy_id: str, seed: Any, id: Any, t: Any
    ) -> None:
        self.action = action
        self.log_prob = log_prob
        self.extras = extras
        self.policy_id = policy_id
        self.seed = seed
        self.id = id
        self.t = t

    def __repr__(self) -> str:
        return f"Decision({', '.join(f'{name}={getattr(self, name)!r}' for name in self.__slots__)})"
