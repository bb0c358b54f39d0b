"""A client's connection, on which no call outlasts its deadline: a time of `time.monotonic`."""

import errno
import os
import select
import socket
import ssl
import time
from abc import ABC, abstractmethod
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from td3_serve import _core
from td3_serve._protocol.address import Address
from td3_serve._protocol.frame import Frame

Result = TypeVar("Result")
# Work that yields the poll events that it waits for, and so can go on in a later step.
Task = Generator[int, None, Result]


class RefusedError(Exception):
    """The server is there and says no, or is not one that this client can use."""


@dataclass(frozen=True)
class Endpoint:
    address: Address
    # Resolved once: looking a name up has no deadline.
    family: socket.AddressFamily
    target: Any
    policy: str | None
    token: str | None = field(repr=False)
    tls: ssl.SSLContext | None


class Link(ABC):
    """After an OSError, a ProtocolError or a RefusedError it must be closed."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.born = time.monotonic()
        self.is_open = False
        # With it, a step needs no Python.
        self.caller: _core.Caller | None = None
        self._endpoint = endpoint
        self._socket = self._new_socket()
        self._greeting = self._greet()

    def open(self, until: float) -> Frame | None:
        """Goes on with connecting. At its end it gives the server's contract."""
        contract = self._run(self._greeting, until)
        self.is_open = contract is not None
        return contract

    def close(self) -> None:
        self._greeting.close()
        self.caller = None
        self._socket.close()

    @abstractmethod
    def post(self, contract: _core.Contract, request: bytes) -> None:
        """Sends a step, as far as that takes no waiting."""

    @abstractmethod
    def reply(self, until: float) -> Frame | None:
        """To the last step. Replies to earlier ones are dropped."""

    @abstractmethod
    def _greet(self) -> Task[Frame]: ...

    def _run(self, task: Task[Result], until: float) -> Result | None:
        """A task that is resumed too early only yields again."""
        try:
            events = next(task)
            while time.monotonic() < until and _core.wait_for(self._socket.fileno(), events, until):
                events = next(task)
        except StopIteration as end:
            result: Result = end.value
            return result
        return None

    def _new_socket(self) -> socket.socket:
        return socket.socket(self._endpoint.family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)

    def _connect(self) -> Task[None]:
        if self._endpoint.family != socket.AF_UNIX:
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while failure := self._socket.connect_ex(self._endpoint.target):
            if failure == errno.EISCONN:
                return
            if failure not in (errno.EINPROGRESS, errno.EALREADY):
                raise OSError(failure, os.strerror(failure))
            yield select.POLLOUT
