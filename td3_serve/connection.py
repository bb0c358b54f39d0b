"""A client's TCP connection, on which no call outlasts its deadline."""

import errno
import os
import select
import socket
import time
from typing import Any

from td3_serve.frame import Decoder, Frame, FrameError, Kind, encode


class Connection:
    """Requests and their replies. Deadlines are times of `time.monotonic`.

    `DeadlineError` leaves it usable. After any other error it must be closed.
    """

    def __init__(self, family: socket.AddressFamily, target: Any) -> None:
        self._socket = socket.socket(family, socket.SOCK_STREAM)
        self._socket.setblocking(False)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._readable, self._writable = select.poll(), select.poll()
        self._readable.register(self._socket, select.POLLIN)
        self._writable.register(self._socket, select.POLLOUT)
        self._decoder = Decoder()
        self._sequence = 0
        self._unsent = b""
        # Connecting goes on in the background; the first send waits for it and reports a failure.
        failure = self._socket.connect_ex(target)
        if failure not in (0, errno.EINPROGRESS):
            self.close()
            raise OSError(failure, os.strerror(failure))

    def close(self) -> None:
        self._socket.close()

    def send(self, kind: Kind, checksum: int, payload: bytes, deadline: float) -> None:
        self._flush(deadline)
        self._sequence = (self._sequence + 1) & 0xFFFFFFFF
        self._unsent = encode(kind, self._sequence, checksum, payload)
        self._flush(deadline)

    def receive(self, deadline: float) -> Frame:
        """The reply to the last request. Late replies to earlier ones are dropped."""
        self._flush(deadline)
        while True:
            while frame := self._decoder.next():
                if frame.kind == Kind.ERROR:
                    raise FrameError(f"the server says: {frame.payload.decode(errors='replace')}")
                if frame.sequence == self._sequence:
                    return frame
            _wait(self._readable, deadline)
            self._read()

    def _read(self) -> None:
        try:
            data = self._socket.recv(1 << 16)
        except BlockingIOError:
            return
        if not data:
            raise ConnectionError("the server closed the connection")
        self._decoder.feed(data)

    def _flush(self, deadline: float) -> None:
        while self._unsent:
            try:
                self._unsent = self._unsent[self._socket.send(self._unsent) :]
            except OSError as error:
                if error.errno not in (errno.EAGAIN, errno.ENOTCONN):
                    raise
                self._read()  # a server that cannot send its late replies stops reading
                _wait(self._writable, deadline)


def _wait(poller: "select.poll", deadline: float) -> None:
    # poll counts whole milliseconds. Rounding down spins through the last one, and is never late.
    while (left := deadline - time.monotonic()) > 0:
        if poller.poll(min(int(left * 1000), 60_000)):
            return
    raise DeadlineError


class DeadlineError(Exception):
    """The deadline passed. Unlike the system's own time-outs, it says nothing of the connection."""
