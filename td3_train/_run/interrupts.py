"""Holds the signals that stop a run back, until it reaches a point where it can be saved."""

import os
import signal
import sys
import threading
from contextlib import suppress
from types import FrameType
from typing import Any, Self

# These ask any program to stop, so they stop a run whoever else handles them.
STOPS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
# Schedulers send these before a time limit. With a handler, they mean something else.
_WARNINGS = signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU

_active: list["Interrupts"] = []


class Interrupts:
    """The first signal takes its usual course on leaving the block. An ignored one stays ignored.

    Only the main thread can handle signals. On any other, this does nothing.
    """

    def __init__(self) -> None:
        self.received: int | None = None
        self._before: dict[int, Any] = {}
        # The handlers that were installed within the block, as by an env.
        self._displaced: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (*STOPS, *_WARNINGS):
                handler = signal.getsignal(number)
                if handler == signal.SIG_DFL or (number in STOPS and handler != signal.SIG_IGN):
                    self._before[number] = signal.signal(number, self._note)
            _active.append(self)
        return self

    def _note(self, number: int, _: FrameType | None) -> None:
        self.received = self.received or number

    def stops_the_run(self, number: int) -> bool:
        return number in self._before and (
            number in STOPS or signal.getsignal(number) == self._note
        )

    def ends_the_process(self, number: int | None) -> bool:
        """Whether this signal's usual course does, as far as that can be known."""
        handler = self._before[number or 0]
        if handler is signal.default_int_handler:
            return not hasattr(sys, "ps1")  # a notebook or a prompt goes on
        return not callable(handler)

    def reclaim(self) -> None:
        """After code that may have installed handlers of its own, in Python or in C."""
        for number in self._before.keys() & STOPS:
            if (other := signal.signal(number, self._note)) != self._note and not self.received:
                self._displaced[number] = other

    def call_displaced_handler(self) -> None:
        """Once the run is saved. The signal decides the status, whatever the handler raises."""
        handler = self._displaced.pop(self.received or 0, None)
        if callable(handler):
            with suppress(BaseException):
                handler(self.received, None)

    def _restore(self) -> None:
        if self in _active:
            _active.remove(self)
        while self._before:
            number, handler = self._before.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._restore()
        if self.received is None or (kind and issubclass(kind, Exception)):
            return
        if signal.getsignal(self.received) == signal.SIG_DFL:
            raise SystemExit(128 + self.received)  # unlike the default, this lets callers clean up
        signal.raise_signal(self.received)


def _restore_in_child() -> None:
    """An env's subprocess has no run to save, and must not outlive a signal."""
    while _active:
        _active[-1]._restore()


os.register_at_fork(after_in_child=_restore_in_child)
