"""Records an environment's first episode as a GIF."""

import io
import math
import os
from pathlib import Path

import gymnasium as gym
import numpy as np
from PIL import Image

from rlserve.environments import Env
from rlserve_exporters import atomic
from rlserve_runtime.errors import InputError

_FASTEST_FPS = 50  # Viewers slow down a GIF whose frames are shorter than 20 ms.
_MOST_FRAMES = 1500


class Recorder:
    def __init__(self, env: Env, path: Path) -> None:
        if path.suffix.lower() != ".gif":
            raise InputError(f"--video writes a GIF, but {path} is not named like one. End the name in .gif.")
        # Rendering needs no screen, but SDL would complain that there is none.
        for driver in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):
            os.environ.setdefault(driver, "dummy")
        self._env, self._path = env, path
        fps = env.metadata.get("render_fps") or 30
        self._stride = math.ceil(fps / _FASTEST_FPS)
        self._milliseconds = round(1000 * self._stride / fps)
        self._frames: list[Image.Image] = []
        self._steps = 0

    def capture(self, episode: int, *_: object) -> None:
        if episode == 0 and self._steps % self._stride == 0 and len(self._frames) < _MOST_FRAMES:
            try:
                frame = self._env.render()
            except (gym.error.Error, NotImplementedError) as error:
                raise InputError(f"It cannot draw itself: {error} Leave out --video.") from error
            if not isinstance(frame, np.ndarray):
                raise InputError("It has no rgb_array render mode. Leave out --video.")
            self._frames.append(Image.fromarray(frame).quantize(64, Image.Quantize.FASTOCTREE))
        self._steps += 1

    def save(self) -> None:
        gif = io.BytesIO()
        first, *rest = self._frames
        first.save(gif, "GIF", save_all=True, append_images=rest, duration=self._milliseconds, loop=0)
        atomic.write_bytes(self._path, gif.getvalue())
