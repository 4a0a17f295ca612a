"""Records an environment's first episode as a GIF."""

import os
from pathlib import Path

import gymnasium as gym
import numpy as np

from rlserve.environments import Env
from rlserve.evaluation.gif import Gif
from rlserve_runtime.errors import InputError
from rlserve_runtime.support.arrays import Array


class Recorder(Gif):
    def __init__(self, env: Env, path: Path) -> None:
        super().__init__(path, env.metadata.get("render_fps") or 30)
        # Rendering needs no screen, but SDL would complain that there is none.
        for driver in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):
            os.environ.setdefault(driver, "dummy")
        self._env = env

    def capture(self, episode: int, *_: object) -> None:
        if episode == 0:
            self.step(self._draw)

    def _draw(self) -> Array:
        try:
            frame = self._env.render()
        except (gym.error.Error, NotImplementedError) as error:
            raise InputError(f"It cannot draw itself: {error} Leave out --video.") from error
        if not isinstance(frame, np.ndarray):
            raise InputError("It has no rgb_array render mode. Leave out --video.")
        return frame
