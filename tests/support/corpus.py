"""The policies that every target of the compiler is held to: each kind that is exported, and each published one."""

from tests.exporters.adoption.test_real_files import CASES
from tests.support import robot_keys
from tests.support.originals import adopted
from tests.support.policies import every_kind, stored

EXPORTED, ADOPTED = every_kind(), list(CASES)
CORPUS = [*EXPORTED, "others/48-512-256-128-12", *ADOPTED, *robot_keys.ACTIONS]


def path_of(name):
    if name in robot_keys.ACTIONS:
        return robot_keys.with_robot_keys(name)
    return adopted(name).path if name in ADOPTED else stored(name)
