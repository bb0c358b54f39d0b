"""Holds SIGINT and SIGTERM back until training reaches a point where it can be saved."""

import signal
import threading
from types import FrameType
from typing import Any, Self


class Interrupts:
    """The signal takes its usual course on leaving the block. A second one does so at once."""

    def __init__(self) -> None:
        self._before: dict[int, Any] = {}
        self.received: int | None = None

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._before[number] = signal.signal(number, self._note)
        return self

    def _note(self, number: int, _: FrameType | None) -> None:
        self.received = number
        self._restore()

    def _restore(self) -> None:
        while self._before:
            number, handler = self._before.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._restore()
        if self.received is None or kind is not None:
            return
        if signal.getsignal(self.received) == signal.SIG_DFL:
            raise SystemExit(128 + self.received)  # unlike the default, this lets envs close
        signal.raise_signal(self.received)
