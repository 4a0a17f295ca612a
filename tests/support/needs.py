"""For tests that need more than `make install` gives."""

import os
import shutil

import pytest


def need(present, reason):
    """Skips the test for a user who lacks the thing. CI must have everything, so there it fails."""
    if not present:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def need_programs(*names):
    for name in names:
        need(shutil.which(name), f"{name} is not installed. On Debian, .ci/host-tools installs it.")
