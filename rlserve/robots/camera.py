"""Films a simulation from beside the robot. It needs OpenGL, but no screen."""

import contextlib
import importlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import mujoco
import numpy as np

from rlserve.robots.simulation import Simulation
from rlserve_runtime.errors import InputError
from rlserve_runtime.support.arrays import Array

_WIDTH, _HEIGHT = 480, 360
_SKY = (232, 238, 245)


@contextlib.contextmanager
def filming(simulation: Simulation) -> Iterator[Callable[[], Array]]:
    """Gives a function that draws the present frame, as `[height, width, 3]` bytes."""
    model, data = simulation.model, simulation.data
    model.vis.global_.offwidth, model.vis.global_.offheight = _WIDTH, _HEIGHT
    model.vis.quality.shadowsize = 0  # Without a GPU, shadows take most of the time.
    model.vis.headlight.ambient, model.vis.headlight.diffuse = [0.45] * 3, [0.55] * 3
    options, camera = _options(simulation), mujoco.MjvCamera()
    camera.distance, camera.azimuth, camera.elevation = 0.6 + 2.2 * simulation.standing_height, 120, -12
    with contextlib.ExitStack() as stack:
        stack.callback(_gl_context().free)
        context = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_100)
        stack.callback(context.free)
        scene, view = mujoco.MjvScene(model, 10_000), mujoco.MjrRect(0, 0, _WIDTH, _HEIGHT)
        scene.flags[[int(mujoco.mjtRndFlag.mjRND_SHADOW), int(mujoco.mjtRndFlag.mjRND_REFLECTION)]] = 0
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, context)

        def frame() -> Array:
            camera.lookat = [*simulation.position, 0.85 * simulation.standing_height]
            mujoco.mj_comPos(model, data)  # Lights may follow the robot, and have no place before the first step.
            mujoco.mj_camlight(model, data)
            mujoco.mjv_updateScene(model, data, options, None, camera, mujoco.mjtCatBit.mjCAT_ALL, scene)
            mujoco.mjr_render(view, scene, context)
            pixels, depth = np.empty((_HEIGHT, _WIDTH, 3), np.uint8), np.empty((_HEIGHT, _WIDTH), np.float32)
            mujoco.mjr_readPixels(pixels, depth, view, context)
            pixels[depth == 1] = _SKY
            return pixels[::-1]

        yield frame


def _options(simulation: Simulation) -> Any:
    """If most links are not drawn, it shows the collision geoms too. If that is not enough, it adds a stick figure."""
    model, options = simulation.model, mujoco.MjvOption()
    links = np.flatnonzero(model.body_rootid == simulation.base)

    def is_mostly_undrawn() -> bool:
        return bool(np.isin(links, model.geom_bodyid[options.geomgroup[model.geom_group.clip(0, 5)] > 0]).mean() < 0.5)

    if is_mostly_undrawn():
        options.geomgroup[:] = 1
    if is_mostly_undrawn():
        options.flags[mujoco.mjtVisFlag.mjVIS_AUTOCONNECT] = 1
        model.stat.meansize, model.vis.scale.connect = simulation.standing_height, 0.035
        model.vis.rgba.connect = [0.95, 0.55, 0.15, 1]
    options.sitegroup[:] = 0
    return options


def _gl_context() -> Any:
    """MuJoCo's own default needs a screen, so on Linux it is EGL, unless MUJOCO_GL chooses another."""
    try:
        is_chosen = sys.platform != "linux" or os.environ.get("MUJOCO_GL")
        context = (mujoco if is_chosen else importlib.import_module("mujoco.egl")).GLContext(_WIDTH, _HEIGHT)
        context.make_current()
    except Exception as error:  # Each of OpenGL's loaders has its own errors.
        raise InputError(
            f"--video needs OpenGL, which did not start ({error}). On Debian: apt-get install libegl1 libgl1"
        ) from error
    return context
