"""The last resort against a C call that hangs with the GIL, as pybind11's bindings hold it."""

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

_ALARM = signal.SIGRTMIN + 10


class GilAlarm:
    """Calls `handler` on the main thread, within whatever C call it is in.

    That is not safe at every point of every C call. So it takes one of the signals `stops` in the
    socket `wakeups`, or a first `beat`, and then `seconds` without a beat.
    """

    def __init__(
        self, handler: Callable[[], None], seconds: float, wakeups: int, stops: Iterable[int]
    ) -> None:
        self._parent = os.getpid()
        script = Path(__file__).with_name("alarm_process.py")
        arguments = script, seconds, self._parent, wakeups, int(_ALARM), *map(int, stops)
        self._sentinel = subprocess.Popen(
            [sys.executable, "-I", "-S", *map(str, arguments)],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[wakeups],
            start_new_session=True,
        )
        # Unlike those of the signal module, a C handler does not wait for the call to return.
        self._handler = ctypes.CFUNCTYPE(None, ctypes.c_int)(lambda _: handler())
        ctypes.CDLL(None).signal(_ALARM, self._handler)

    def beat(self) -> None:
        assert self._sentinel.stdin
        with suppress(OSError):
            self._sentinel.stdin.write(b".")

    def close(self) -> None:
        signal.signal(_ALARM, signal.SIG_IGN)
        with self._sentinel:  # a forked child only closes its copy of the pipe
            if os.getpid() == self._parent:
                self._sentinel.kill()
