"""Makes the CUDA target choose tiles that a small test would not otherwise reach."""

import contextlib
import dataclasses
from unittest import mock

from rlserve_runtime.compiler.targets import cuda


@contextlib.contextmanager
def split_into_launches():
    """As if no network fitted in shared memory."""
    choose = cuda.choose_tile

    def split(schedule, card, most_rows):
        return dataclasses.replace(choose(schedule, card, min(most_rows, 32)), is_split=True)

    with mock.patch.object(cuda, "choose_tile", split):
        yield
