"""Collects frames, and writes them as a GIF."""

import io
import math
from collections.abc import Callable
from pathlib import Path

from PIL import Image

from rlserve_exporters import atomic
from rlserve_runtime.errors import InputError
from rlserve_runtime.support.arrays import Array

_MOST_FRAMES = 1500


class Gif:
    def __init__(self, path: Path, steps_per_second: float, most_fps: float = 50) -> None:
        """Viewers slow down a GIF that has over 50 frames a second."""
        if path.suffix.lower() != ".gif":
            raise InputError(f"--video writes a GIF, but {path} is not named like one. End the name in .gif.")
        self._path, self._stride = path, math.ceil(steps_per_second / most_fps - 1e-6)
        self._milliseconds = round(1000 * self._stride / steps_per_second)
        self._frames: list[Image.Image] = []
        self._steps = 0

    def step(self, draw: Callable[[], Array]) -> None:
        """Counts a step, and draws it if the GIF shows it."""
        if self._steps % self._stride == 0 and len(self._frames) < _MOST_FRAMES:
            self._frames.append(Image.fromarray(draw()).quantize(64, Image.Quantize.FASTOCTREE))
        self._steps += 1

    def save(self) -> None:
        gif = io.BytesIO()
        first, *rest = self._frames
        first.save(gif, "GIF", save_all=True, append_images=rest, duration=self._milliseconds, loop=0)
        atomic.write_bytes(self._path, gif.getvalue())
