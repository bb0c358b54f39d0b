"""Writes a runner's steps to a file while it runs."""

import os
import warnings
import weakref
from typing import Self

from td3_serve import _core
from td3_serve._runtime.runner import Guarded
from td3_serve._shared.errors import RecordingError, reraised_as

_open: "weakref.WeakSet[Recorder]" = weakref.WeakSet()


def _leave_to_parent() -> None:
    """A forked process lacks the recorders' threads, so its steps would vanish."""
    for recorder in _open:
        recorder._finalizer.detach()
        recorder._is_inherited = True
        if runner := recorder._runner():
            runner._recorder_is_lost = True
    _open.clear()


os.register_at_fork(after_in_child=_leave_to_parent)


class Recorder(_core.Recorder):
    """A thread of its own drains the ring of `record_steps`; `written` and `dropped` count steps.

    It records until `close`, or else as long as the runner lives. An existing file is never
    overwritten.
    """

    def __init__(self, runner: Guarded, path: str | os.PathLike[str]) -> None:
        with reraised_as(RecordingError):
            super().__init__(runner, path)
        self._runner = weakref.ref(runner)
        self._is_inherited = runner._recorder_is_lost = False
        self._failure: str | None = None
        # It keeps the recorder alive, and also runs when the program exits.
        self._finalizer = weakref.finalize(runner, self._end_with_runner)
        _open.add(self)

    def close(self) -> None:
        """Write what is left. Raises RecordingError if any write has failed.

        In a forked process it leaves the file to the parent, and the runner goes on unrecorded.
        """
        if self._is_inherited:
            if runner := self._runner():
                runner._recorder_is_lost = False
            return
        self._finalizer.detach()
        self._finish()
        failure, self._failure = self._failure, None
        if failure:
            raise RecordingError(failure)

    def _finish(self) -> None:
        _open.discard(self)
        try:
            super().close()
        except _core.Error as error:
            self._failure = str(error)

    def _end_with_runner(self) -> None:
        self._finish()
        if self._failure:
            warnings.warn(self._failure, stacklevel=1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
