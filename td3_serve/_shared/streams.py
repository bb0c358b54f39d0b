"""Output that may have lost its reader, as after a dropped ssh connection or `| head`."""

import errno
import os
from contextlib import suppress
from typing import Any, TextIO, cast


class _Lossy:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
        except OSError as error:
            self._give_up(error)
        return len(text)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except OSError as error:
            self._give_up(error)

    def _give_up(self, error: OSError) -> None:
        """Python flushes the stream as it exits, and a failure then would change the status."""
        if error.errno in (errno.EIO, errno.EPIPE):
            with suppress(OSError), open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())


def lossy(stream: TextIO) -> TextIO:
    """What cannot be written to it is dropped."""
    return stream and cast(TextIO, _Lossy(stream))
