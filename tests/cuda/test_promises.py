"""Agents and groups on CUDA, by both routes."""

from tests.gpu.promises import *  # noqa: F403
