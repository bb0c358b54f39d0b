"""Gets a run out of an env that hangs, once a signal has asked it to stop."""

import multiprocessing
import os
import select
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any, TypeVar

from td3_train._reporter import say
from td3_train._run.gil_alarm import GilAlarm
from td3_train._run.interrupts import Interrupts

# In seconds: what a step gets to finish, and the envs to close, which may park a robot.
STEP_PATIENCE, CLOSE_PATIENCE = 5.0, 10.0
# What an env gets to unwind from the exception, and to close after it has hung.
UNWIND_PATIENCE = 2.0
# For how long a C call may keep every thread from running, once a signal has come.
GIL_PATIENCE = 5.0
# `timeout`, shells and launchers deliver one request twice, and SIGHUP and SIGXCPU repeat.
_ECHO_SECONDS, _INSISTENT = 0.3, (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT)
_TICK_SECONDS = 0.05
# No env has a handler for this one.
_BREAK = signal.SIGRTMIN + 9

_Result = TypeVar("_Result")


class Interrupted(KeyboardInterrupt):
    """An env that stops its motors on Ctrl-C does so for this too."""


class Watchdog(Interrupts):
    """A signal never breaks into td3's own work, only into what runs through `call`.

    There, it first waits for the call to finish, and then raises `Interrupted` in it. If the call
    swallows that, or is stuck in C, a thread saves the run by `rescue` and ends the process.
    """

    def __init__(self) -> None:
        super().__init__()
        self.rescue: Callable[[], None] = lambda: None
        self.has_hung = False
        # The patience of the call under way. Each call has a list of its own, to tell them apart.
        self._call: list[float] | None = None
        self._broken: list[float] | None = None
        self._is_rescuing = self._is_parked = False
        self._reading = threading.Lock()
        self._alarm: GilAlarm | None = None
        self._thread: threading.Thread | None = None

    def call(self, patience: float, function: Callable[..., _Result], *arguments: Any) -> _Result:
        """For the user's code. What it returns after it was broken into is not to be trusted."""
        outer, call = self._call, [patience]
        try:
            self._call = call
            result = function(*arguments)
        finally:
            self._call = outer
            while self._is_rescuing:
                time.sleep(_TICK_SECONDS)
        if self._broken is call:
            raise Interrupted
        return result

    def hold(self) -> None:
        """The rest of the call under way is td3's own work."""
        self._call = None

    def raise_if_interrupted(self) -> None:
        if self.received:
            raise Interrupted

    def catch_up(self) -> None:
        """An env's own handler may have raised before the thread has heard of its signal."""
        while self._thread and self._has_news(0):
            time.sleep(_TICK_SECONDS)
        with self._reading:
            self.reclaim()

    def __enter__(self) -> "Watchdog":
        super().__enter__()
        if self._before:
            self._process = os.getpid()
            pair = socket.socketpair(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
            self._reader, self._writer = (end.detach() for end in pair)
            # Python's handlers wait for the main thread, but this hears of each signal at once.
            self._wakeup_before = signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)
            fatal = filter(self.ends_the_process, self._before)
            with suppress(OSError):  # a program that embeds Python may have none to start
                self._alarm = GilAlarm(self._let_go, GIL_PATIENCE, self._reader, fatal)
            self._before[_BREAK] = signal.signal(_BREAK, self._break)
            self._thread = threading.Thread(target=self._watch, name="td3 watchdog", daemon=True)
            self._thread.start()
        return self

    def _note(self, number: int, frame: FrameType | None) -> None:
        super()._note(number, frame)
        with suppress(OSError):  # an env's event loop may have taken the wakeups
            os.write(self._writer, b"\0")

    def _break(self, *_: object) -> None:
        if self._call is not None and self._call is self._broken and not self._is_parked:
            raise Interrupted

    def _let_go(self) -> None:
        """The main thread hands the GIL to the watchdog's, and never returns to the hung call."""
        if call := self._call:
            self._broken, self._is_parked = call, True
            while True:
                time.sleep(_TICK_SECONDS)

    def _restore(self) -> None:
        if thread := self._thread:
            self._thread = None
            signal.set_wakeup_fd(self._wakeup_before)
            if os.getpid() == self._process:
                os.write(self._writer, b"\0")
                thread.join()
            if self._alarm:
                self._alarm.close()
        super()._restore()
        if thread:
            os.close(self._reader)
            os.close(self._writer)

    def _has_news(self, timeout: float | None) -> bool:
        waiting = select.poll()
        waiting.register(self._reader, select.POLLIN)
        return bool(waiting.poll(timeout and timeout * 1000))

    def _signals(self, timeout: float | None) -> list[int]:
        """Those that arrive and stop the run."""
        if not self._has_news(timeout):
            return []
        with self._reading:
            numbers = os.read(self._reader, 4096).replace(b"\0", b"")
            stops = [number for number in numbers if self.stops_the_run(number)]
            self.received = self.received or next(iter(stops), None)
        if self._wakeup_before != -1:
            with suppress(OSError):
                os.write(self._wakeup_before, bytes(n for n in numbers if n not in stops))
        return stops

    def _watch(self) -> None:
        while self._thread and not self.received:
            self._signals(None)
        first = since = time.monotonic()
        call, rescued = None, None
        while self._thread:
            if self._alarm and self.ends_the_process(self.received):
                self._alarm.beat()
            numbers, now = self._signals(_TICK_SECONDS), time.monotonic()
            insists = now > first + _ECHO_SECONDS and any(n in _INSISTENT for n in numbers)
            if call is not self._call:
                call, since = self._call, now
            if call is None or call is rescued:
                continue
            if call is not self._broken and (insists or now >= since + call[0]):
                self._broken, self.has_hung, since = call, call[0] > 0, now
                signal.pthread_kill(threading.main_thread().ident or 0, _BREAK)
            elif call is self._broken and now >= since + UNWIND_PATIENCE:
                self._give_up(rescued := call)

    def _give_up(self, call: list[float]) -> None:
        self._is_rescuing = True  # before the look, so that the main thread cannot slip past it
        if self._call is call:
            status = 128 + (self.received or 0)
            try:
                self.rescue()
            except Exception as error:
                say(f"error: {error}")
                status = 2
            if self._is_parked or self.ends_the_process(self.received):
                say("The env does not respond, so td3 exits without closing it")
                for child in multiprocessing.active_children():
                    if child.daemon:  # as Python would at its exit
                        child.kill()
                os._exit(status)
        self._is_rescuing = False
