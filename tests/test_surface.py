"""A program written against a release works with every later one, so no change to the surface may be an accident."""

import difflib

import pytest

from tests import surface

ADVICE = """
A line that is gone or changed can break users' programs: put it back, unless the change only adds an optional argument.
A new line is promised for good. If you mean that, document it and run `python -m tests.surface`."""


def test_the_public_surface_is_as_listed():
    listed, found = surface.LISTING.read_text(encoding="utf-8").splitlines(), surface.listing().splitlines()
    if changes := list(difflib.unified_diff(listed, found, "tests/surface.txt", "the code", n=0, lineterm="")):
        pytest.fail("\n".join([*changes, ADVICE]), pytrace=False)
