"""Reads HTTP/1.1 replies from a socket that does not block."""

import re
import select
from collections.abc import Callable
from typing import NamedTuple

from td3_serve import _core
from td3_serve._client.link import Task
from td3_serve._core import ProtocolError

_LONGEST_HEAD = 1 << 16
# Both directions: no wait, but a look at the deadline.
_AT_ONCE = select.POLLIN | select.POLLOUT
_STATUS = re.compile(r"http/1\.([01]) ([0-9]{3})")
_CHUNK_SIZE = re.compile(rb"([0-9a-fA-F]{1,16})[ \t]*(;.*)?")


class HttpReply(NamedTuple):
    status: int
    # In lower case.
    headers: dict[str, str]
    body: bytes
    ends_connection: bool


def _expect_fitting(length: int) -> None:
    if length > _core.largest_payload:
        raise ProtocolError(f"an answer cannot have {length} bytes")


def length_in(headers: dict[str, str], name: str) -> int | None:
    if (text := headers.get(name)) is None:
        return None
    if not (text.isdecimal() and len(text) < 20):
        raise ProtocolError(f"the answer's {name} is {text!r:.40}")
    return int(text)


class ReplyReader:
    """`receive` gives the connection's next bytes, and none at its end."""

    def __init__(self, receive: Callable[[], Task[bytes]]) -> None:
        self._receive, self._received = receive, bytearray()

    def read(self) -> Task[HttpReply]:
        while True:
            head = yield from self._until(b"\r\n\r\n", b"HTTP/")
            first, *lines = head.decode("latin-1").lower().split("\r\n")
            if not (found := _STATUS.match(first)):
                raise ProtocolError("the peer does not speak HTTP")
            if (status := int(found[2])) >= 200:
                break
            yield _AT_ONCE  # that was an interim reply
        fields = (line.partition(":") for line in lines)
        headers = {name: value.strip() for name, _, value in fields}
        connection = headers.get("connection", "")
        ends = "close" in connection or (found[1] == "0" and "keep-alive" not in connection)

        if coding := headers.get("transfer-encoding"):
            if coding != "chunked":
                raise ProtocolError(f"the answer has the transfer encoding {coding!r:.40}")
            body = yield from self._chunks()
        elif status in (204, 304):
            body = b""
        elif (length := length_in(headers, "content-length")) is not None:
            _expect_fitting(length)
            body = yield from self._take(length)
        else:
            body, ends = (yield from self._rest()), True
        return HttpReply(status, headers, body, ends)

    def _chunks(self) -> Task[bytes]:
        body, count = bytearray(), 0
        while True:
            if not (found := _CHUNK_SIZE.fullmatch((yield from self._until(b"\r\n")))):
                raise ProtocolError("a chunk of the answer does not begin with its size")
            if not (size := int(found[1], 16)):
                break
            _expect_fitting(len(body) + size)
            body += yield from self._take(size)
            if (yield from self._take(2)) != b"\r\n":
                raise ProtocolError("a chunk of the answer is longer than it says")
            if (count := count + 1) % 64 == 0:
                yield _AT_ONCE
        while (yield from self._until(b"\r\n")):  # trailers
            yield _AT_ONCE
        return bytes(body)

    def _until(self, mark: bytes, start: bytes = b"") -> Task[bytes]:
        received = self._received
        while (end := received.find(mark)) < 0:
            if len(received) > _LONGEST_HEAD or not start.startswith(received[: len(start)]):
                raise ProtocolError("the peer does not speak HTTP")
            yield from self._more()
        taken, received[: end + len(mark)] = bytes(received[:end]), b""
        return taken

    def _take(self, length: int) -> Task[bytes]:
        received = self._received
        while len(received) < length:
            yield from self._more()
        taken, received[:length] = bytes(received[:length]), b""
        return taken

    def _rest(self) -> Task[bytes]:
        while (yield from self._more(may_end=True)):
            _expect_fitting(len(self._received))
        return (yield from self._take(len(self._received)))

    def _more(self, may_end: bool = False) -> Task[bool]:
        if len(self._received) > _LONGEST_HEAD:
            yield _AT_ONCE
        data = yield from self._receive()
        if not (data or may_end):
            raise ConnectionError("the connection was closed")
        self._received += data
        return bool(data)
