"""`--view`: MuJoCo's own window, in real time, with keys that steer."""

import copy
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import glfw
import mujoco
import mujoco.viewer

from td3_serve._shared.errors import UsageError
from td3_serve._sim.rehearsal import Watcher, steps_per_frame
from td3_serve._sim.robot import Robot
from td3_serve._sim.scenery import aim
from td3_serve.realtime import FixedRate

_STEP = 0.1  # m/s or rad/s
# The axis and the direction. The viewer has uses of its own for the letters and the digits.
_KEYS = {
    glfw.KEY_UP: (0, 1),
    glfw.KEY_DOWN: (0, -1),
    glfw.KEY_PAGE_UP: (1, 1),
    glfw.KEY_PAGE_DOWN: (1, -1),
    glfw.KEY_LEFT: (2, 1),
    glfw.KEY_RIGHT: (2, -1),
}
_LEGEND = "x: Up, Down\ny: Page Up, Page Down\nyaw: Left, Right\nstop: Space"


def _expect_screen() -> None:
    """Without one, the viewer would wait for ever."""
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        if glfw.init():
            glfw.window_hint(glfw.VISIBLE, False)
            window = glfw.create_window(64, 64, "", None, None)
            glfw.default_window_hints()
            if window:
                glfw.destroy_window(window)
                return
    cause = f" ({said[0].message})" if said else ""
    raise UsageError(f"--view cannot open a window{cause}. Without a screen, use --video")


@contextmanager
def viewing(robot: Robot, can_steer: bool) -> Iterator[Watcher]:
    _expect_screen()
    # The window has a copy of the state, so that its own reset key cannot move the robot.
    model, shown = robot.model, copy.copy(robot.data)

    def steer(key: int) -> None:
        command = robot.command.copy()
        if key == glfw.KEY_SPACE:
            command[:] = 0
        elif key in _KEYS:
            axis, direction = _KEYS[key]
            command[axis] = round(command[axis] + direction * _STEP, 6) + 0.0
        robot.command = command

    def show() -> bool:
        with window.lock():
            mujoco.mj_copyData(shown, model, robot.data)
        if can_steer:
            values = "{:.2f} m/s\n{:.2f} m/s\n{:.2f} rad/s".format(*robot.command)
            window.set_texts((None, None, _LEGEND, values))
        window.sync()
        robot.data.xfrc_applied[:] = shown.xfrc_applied  # a drag of the mouse
        pace.wait()
        return bool(window.is_running())

    others = set(threading.enumerate())
    window = mujoco.viewer.launch_passive(
        model,
        shown,
        key_callback=steer if can_steer else None,
        show_left_ui=False,
        show_right_ui=False,
    )
    threads = set(threading.enumerate()) - others
    try:
        with window.lock():
            aim(window.cam, model, shown, robot.binding)
        pace = FixedRate(steps_per_frame(robot) * robot.timestep)
        yield show
    finally:
        window.close()
        for thread in threads:  # if it still draws when Python exits, the process crashes
            thread.join()
