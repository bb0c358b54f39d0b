"""Envs that exit, hang or meddle with their process, at a point that a test chooses."""

import ctypes
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium.spaces import Box


def leave():
    sys.exit()


def leave_with_a_status():
    raise SystemExit(3)


def leave_with_words():
    sys.exit("the valve is stuck")


def interrupt():
    raise KeyboardInterrupt


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def vanish():
    os._exit(0)


def carry_on():
    pass


def hang():
    time.sleep(600)


def spin():
    while True:
        pass


def swallow():
    while True:
        with suppress(BaseException):
            hang()


def swallow_once():
    with suppress(BaseException):
        hang()


def hang_in_c(library=ctypes.CDLL):
    """No signal ends the wait for a mutex."""
    mutex = ctypes.create_string_buffer(128)
    while True:
        library(None).pthread_mutex_lock(mutex)


def hang_with_the_gil():
    hang_in_c(ctypes.PyDLL)


def wait_for_go():
    while not Path("go").exists():
        time.sleep(0.01)


def leave_a_thread():
    threading.Thread(target=hang).start()


def handle_signals():
    def handler(*_):
        Path("handled").touch()
        sys.exit(0)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handler)


def reset_handlers():
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def ignore_signals():
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def change_folder():
    os.makedirs("elsewhere", exist_ok=True)
    os.chdir("elsewhere")


class Plant(gymnasium.Env):
    """$PLANT lists what it does and when, such as "step 70 hang, close 1 leave".

    It is no argument, so that a resumed run can go without. Before each deed, it makes a file of
    that name.
    """

    observation_space = Box(-np.inf, np.inf, (1,))
    action_space = Box(-1, 1, (1,))

    def __init__(self, talks=False):
        self.talks, self.calls = talks, {}
        self.reach("make")

    def reach(self, method):
        self.calls[method] = self.calls.get(method, 0) + 1
        for plan in filter(None, os.environ.get("PLANT", "").split(",")):
            *when, deed = plan.split()
            if when == [method, str(self.calls[method])]:
                Path(deed).touch()
                globals()[deed]()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.reach("reset")
        self.level, self.time = self.np_random.normal(size=1).astype(np.float32), 0
        self.is_judge = 1_000_000 <= (seed or 0) < 1_000_100
        return self.level, {}

    def step(self, action):
        self.reach("judge" if self.is_judge else "step")
        if self.talks:
            print("level", self.level, flush=True)
        self.level, self.time = 0.9 * self.level + action, self.time + 1
        return self.level, -abs(self.level.item()), False, self.time == 25, {}

    def close(self):
        if "step" in self.calls:
            Path("closed").touch()
            self.reach("close")


def in_subprocesses():
    return gymnasium.vector.AsyncVectorEnv([Plant] * 2, context="fork")


def leaving_in_subprocesses():
    parent = os.getpid()
    makers = [Plant, lambda: Plant() if os.getpid() == parent else leave()]
    return gymnasium.vector.AsyncVectorEnv(makers, context="fork")
