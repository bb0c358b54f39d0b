"""An env's frames as a video file."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from td3_serve._shared.errors import UsageError
from td3_serve._shared.outputs import Output
from td3_serve._shared.video import Frame, writing_video
from td3_train._envs.forms import AnyEnv
from td3_train._envs.make import describe_failure


def _frame(env: AnyEnv) -> Frame:
    try:
        frame: Any = env.render()
    except Exception as error:
        raise UsageError(
            f"the env cannot draw itself: {describe_failure(error)}. "
            "Without a screen, MuJoCo needs MUJOCO_GL=egl or MUJOCO_GL=osmesa"
        ) from error
    frame = np.asarray(frame[0] if isinstance(frame, tuple) else frame)
    if frame.ndim != 3 or frame.shape[2] not in (3, 4):
        raise UsageError("the env gives no RGB frames for render_mode='rgb_array'")
    return np.ascontiguousarray(frame[:, :, :3], np.uint8)


@contextmanager
def recording(env: AnyEnv, output: Output) -> Iterator[Callable[[], None]]:
    """Gives a function that adds the env's present frame."""
    for driver in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):
        os.environ.setdefault(driver, "dummy")
    with writing_video(output, env.metadata.get("render_fps") or 30) as add_frame:
        yield lambda: add_frame(_frame(env))
