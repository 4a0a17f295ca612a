"""GPU drivers do not survive `fork`, so only the process that first used one may use it."""

import os

from rlserve_runtime.errors import DeviceError

_owner: int | None = None


def claim_gpus() -> None:
    global _owner
    if _owner != os.getpid():
        if _owner is not None:
            raise DeviceError(
                "This process was forked from one that had used a GPU, and drivers do not survive that. "
                "Start workers with multiprocessing's 'spawn' method, and load the policy in each."
            )
        _owner = os.getpid()


def owns_gpus() -> bool:
    return _owner == os.getpid()
