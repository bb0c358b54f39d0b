"""`--video`: frames from a tracking camera, drawn without a screen."""

import importlib
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import mujoco
import numpy as np

from td3_serve._shared.errors import UsageError
from td3_serve._shared.outputs import Output
from td3_serve._shared.video import writing_video
from td3_serve._sim.rehearsal import Watcher, steps_per_frame
from td3_serve._sim.robot import Robot
from td3_serve._sim.scenery import aim

_WIDTH, _HEIGHT = 640, 480
_PACKAGES = {"egl": "libegl1 libgl1 libgl1-mesa-dri", "osmesa": "libosmesa6"}


def _open_context(model: Any, stack: ExitStack) -> Any:
    """Not by mujoco.Renderer, which wants a screen unless MUJOCO_GL was set before the import."""
    library = "osmesa" if os.environ.get("MUJOCO_GL", "").lower() == "osmesa" else "egl"
    try:
        opengl = importlib.import_module(f"mujoco.{library}").GLContext(_WIDTH, _HEIGHT)
        stack.callback(opengl.free)
        opengl.make_current()
        context = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_100)
    except Exception as error:  # PyOpenGL has no one kind of error for a missing library
        raise UsageError(
            f"--video needs OpenGL through {library.upper()}, which does not start "
            f"({' '.join(str(error).split())}). On Debian or Ubuntu: apt install "
            f"{_PACKAGES[library]}"
        ) from None
    stack.callback(context.free)
    mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, context)
    return context


@contextmanager
def filming(robot: Robot, output: Output) -> Iterator[Watcher]:
    model, data = robot.model, robot.data
    model.vis.global_.offwidth, model.vis.global_.offheight = _WIDTH, _HEIGHT
    scene, camera = mujoco.MjvScene(model, 1000 + model.ngeom + model.nsite), mujoco.MjvCamera()
    options, viewport = mujoco.MjvOption(), mujoco.MjrRect(0, 0, _WIDTH, _HEIGHT)
    pixels = np.empty((_HEIGHT, _WIDTH, 3), np.uint8)
    aim(camera, model, data, robot.binding)
    # Without a GPU, a frame would take ten times as long with these at their defaults.
    quality, effects = model.vis.quality, mujoco.mjtRndFlag
    quality.offsamples, quality.numslices, quality.numstacks = 0, 14, 8
    scene.flags[effects.mjRND_SHADOW] = scene.flags[effects.mjRND_REFLECTION] = False

    def draw() -> bool:
        mujoco.mjv_updateScene(
            model, data, options, None, camera, mujoco.mjtCatBit.mjCAT_ALL, scene
        )
        mujoco.mjr_render(viewport, scene, context)
        mujoco.mjr_readPixels(pixels, None, viewport, context)
        add_frame(pixels[::-1])
        return True

    with ExitStack() as stack:
        context = _open_context(model, stack)
        rate = 1 / (steps_per_frame(robot) * robot.timestep)
        add_frame = stack.enter_context(writing_video(output, rate))
        yield draw
