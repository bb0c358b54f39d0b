"""Limits on each HTTP connection. uvicorn itself would wait and buffer without end."""

import asyncio
import json
from http import HTTPStatus
from itertools import chain
from typing import Any, NoReturn

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from td3_serve.server._service import Service

_LONGEST_HEAD = 1 << 16
# Each takes far more memory than its bytes.
_MOST_HEADERS = 256
_LONG_HEAD = f"the headers are past the limit of {_LONGEST_HEAD} bytes, or of {_MOST_HEADERS} lines"
_LONGEST_PIPELINE = 16
GRACE_SECONDS = 5


class _Parser(httptools.HttpRequestParser):
    """httptools drops the body of a request that offers HTTP/2, as Java's clients do by default.

    This one reads that request again without the offer.
    """

    def __init__(self, protocol: HttpToolsProtocol) -> None:
        super().__init__(protocol)
        self.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn's own
        self._protocol = protocol

    def feed_data(self, data: Any) -> None:
        try:
            super().feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            protocol = self._protocol
            kept = [b"%s: %s" % field for field in protocol.headers if field[0] != b"upgrade"]
            if len(kept) == len(protocol.headers):
                raise httptools.HttpParserError("CONNECT is not served") from None
            head = [b"%s %s HTTP/1.1" % (self.get_method(), protocol.url), *kept, b"", b""]
            protocol.parser = _Parser(protocol)
            protocol.parser.feed_data(b"\r\n".join(head) + data[upgrade.args[0] :])


def limited_protocol(
    service: Service, scheme: str, open_now: set[asyncio.Transport]
) -> type[HttpToolsProtocol]:
    limits = service.limits
    shortest = min(limits.idle, limits.stall)

    class Limited(HttpToolsProtocol):
        _timer: asyncio.TimerHandle | None = None
        _deadline = 0.0
        _is_ending = False
        # Requests that have begun and have no answer, and bytes that have not been of any body.
        _unanswered = _head_bytes = 0
        # Why the parsing was ended, if that was a limit.
        _complaint = ""

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self.parser = _Parser(self)
            if len(open_now) >= limits.connections:
                why = f"the server is at its limit of {limits.connections} connections"
                return self._turn_away(HTTPStatus.SERVICE_UNAVAILABLE, why)
            open_now.add(transport)
            self._allow(shortest)
            self._watch()

        def connection_lost(self, exc: Exception | None) -> None:
            open_now.discard(self.transport)
            if self._timer:
                self._timer.cancel()
            super().connection_lost(exc)

        def data_received(self, data: bytes | memoryview) -> None:
            self._head_bytes += len(data)
            super().data_received(data)
            is_long = self._head_bytes > _LONGEST_HEAD or len(self.headers or ()) > _MOST_HEADERS
            if is_long and not self.transport.is_closing():
                self.send_400_response(_LONG_HEAD)

        def send_400_response(self, msg: str) -> None:
            self._turn_away(HTTPStatus.BAD_REQUEST, self._complaint or msg)

        def on_message_begin(self) -> None:
            if not self._unanswered:
                self._allow(limits.stall)
            self._unanswered += 1
            if self._unanswered > _LONGEST_PIPELINE:
                self._end_parsing(f"more than {_LONGEST_PIPELINE} requests are pipelined")
            super().on_message_begin()

        def on_headers_complete(self) -> None:
            # They may have come in one read with their end, which `data_received` cannot tell.
            size = len(self.url) + sum(map(len, chain.from_iterable(self.headers)))
            if size > _LONGEST_HEAD or len(self.headers) > _MOST_HEADERS:
                self._end_parsing(_LONG_HEAD)
            if self.parser.should_upgrade():
                self._unanswered -= 1  # it will begin again
            else:
                super().on_headers_complete()

        def on_body(self, body: bytes) -> None:
            self._head_bytes = 0
            super().on_body(body)

        def on_message_complete(self) -> None:
            self._head_bytes = 0
            if not self.parser.should_upgrade():
                super().on_message_complete()

        def on_response_complete(self) -> None:
            self._unanswered -= 1
            self._allow(limits.stall if self._unanswered else limits.idle)
            if self._is_ending and not self._unanswered:
                self.transport.close()
            super().on_response_complete()

        def shutdown(self) -> None:
            is_done = not (self._unanswered or self.transport.get_write_buffer_size())
            if is_done:  # closing TLS would wait for a client that may not be reading
                self.transport.abort()
            elif self._unanswered:  # uvicorn would take a request that lacks headers for none
                self._is_ending = True
                self.loop.call_later(GRACE_SECONDS, self.transport.abort)
            else:
                super().shutdown()

        def _allow(self, seconds: float) -> None:
            self._deadline = self.loop.time() + seconds

        def _watch(self) -> None:
            """It looks before any new deadline can be due, so that a request sets no timer."""
            if (left := self._deadline - self.loop.time()) <= 0:
                return self._cut_off()
            self._timer = self.loop.call_later(min(left, shortest), self._watch)

        def _cut_off(self) -> None:
            service.refusals[scheme] += 1
            self.transport.abort()

        def _end_parsing(self, why: str) -> NoReturn:
            self._complaint = why
            raise OverflowError  # uvicorn answers any error of the parser's with a 400

        def _turn_away(self, status: HTTPStatus, why: str) -> None:
            service.refusals[scheme] += 1
            body = json.dumps({"error": why})
            head = [
                f"HTTP/1.1 {status.value} {status.phrase}",
                "Content-Type: application/json",
                f"Content-Length: {len(body)}",
                "Connection: close",
            ]
            self.transport.write("\r\n".join([*head, "", body]).encode())
            self.transport.close()

    return Limited
