"""A control loop sends the same request at every step, but for its id and its binary tensors.

Between two steps the caches go cold, and then routing and JSON cost more than all the rest. So such
a request is answered from the pattern of the first one.
"""

import re
import time
from typing import NamedTuple

import numpy as np
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from td3_serve._core import Fault
from td3_serve._protocol.tokens import admits_bearer
from td3_serve.server._http.inference import OUTPUTS, Reply, ports, range_warning, warning_bits
from td3_serve.server._http.reading import BINARY_LENGTH, Request
from td3_serve.server._repository import Model, Version
from td3_serve.server._service import Service

_LEADING_ID = re.compile(rb'\{"id": ?"([\w.:-]{1,64})",')
_MOST_PATTERNS = 64
_LENGTH = BINARY_LENGTH.encode()


class _Pattern(NamedTuple):
    model: Model
    version: Version
    tensor_bytes: int
    # The reply's JSON, around the id and the warning.
    before: bytes
    between: bytes
    after: bytes


def _split(head: bytes) -> tuple[bytes, bytes]:
    """The id, and the rest."""
    found = _LEADING_ID.match(head)
    return (found[1], head[found.end() :]) if found else (b"", head)


class Repeats:
    def __init__(self, service: Service, transport: str) -> None:
        self._service, self._transport = service, transport
        # By path, whether there is an id, and the rest of the JSON.
        self._patterns: dict[tuple[str, bool, bytes], _Pattern] = {}

    def learn(
        self, path: str, model: Model, version: Version, body: bytes, asked: Request, reply: Reply
    ) -> None:
        """From a request that succeeded, if its tensors and the reply's lie as in a frame."""
        inputs, outputs = ports(version.contract)
        size = 4 * sum(inputs.values())
        label, rest = _split(body[:-size])
        if (
            reply.json_length is None
            or asked.starts_sequence
            or list(asked.inputs) != list(inputs)
            or list(asked.outputs or outputs) != list(outputs)
            or (asked.rows, asked.binary_bytes) != (1, size)
            or len(reply.body) - reply.json_length != 4 * sum(outputs.values())
            or (asked.id or "").encode(errors="replace") != label
            or b'"id"' in rest
        ):
            return
        head = reply.body[: reply.json_length]
        end = head.rindex(OUTPUTS)
        before, between, after = head[: end - len(reply.warning)], b"", head[end:]
        if label:
            at = before.index(b', "id": "') + len(b', "id": "')
            before, between = before[:at], before[at + len(label) :]
        if len(self._patterns) >= _MOST_PATTERNS:
            self._patterns.clear()
        self._patterns[path, bool(label), rest] = _Pattern(
            model, version, size, before, between, after
        )

    def _answer(self, path: str, length: bytes, body: bytes) -> Reply | None:
        """None for all that is not a plain success, which then takes the usual way."""
        start, split = time.perf_counter(), int(length)
        label, rest = _split(body[:split])
        pattern = self._patterns.get((path, bool(label), rest))
        if not pattern or pattern.version.retired or len(body) - split != pattern.tensor_bytes:
            return None
        try:
            status, tensors = pattern.version.step(row := np.frombuffer(body[split:], "<f4"))
        except Exception:  # the usual way meets it too, and reports it
            return None
        if not status.ok:
            return None
        warning = range_warning(pattern.version, row, status)
        head = b"".join((pattern.before, label, pattern.between, warning, pattern.after))
        statistics = pattern.model.statistics[self._transport]
        statistics.add(time.perf_counter() - start, Fault.none, warning_bits(warning))
        return Reply(head + tensors.tobytes(), len(head))

    def ahead_of(self, application: ASGIApp) -> ASGIApp:
        async def respond(scope: Scope, receive: Receive, send: Send) -> None:
            headers = dict(reversed(scope["headers"]))  # the first of each, as in the routes
            length = headers.get(_LENGTH, b"")
            if not (
                length.isdigit()
                and len(length) < 6
                and scope["method"] == "POST"
                and b"content-encoding" not in headers
                and b"expect" not in headers
                and admits_bearer(self._service.token, headers.get(b"authorization", b""))
            ):
                return await application(scope, receive, send)

            first = await receive()
            is_whole = first["type"] == "http.request" and not first["more_body"]
            if is_whole and (reply := self._answer(scope["path"], length, first["body"])):
                fields = [
                    (_LENGTH, b"%d" % (reply.json_length or 0)),
                    (b"content-length", b"%d" % len(reply.body)),
                    (b"content-type", b"application/octet-stream"),
                ]
                await send({"type": "http.response.start", "status": 200, "headers": fields})
                return await send({"type": "http.response.body", "body": reply.body})

            unread = [first]

            async def receive_again() -> Message:
                return unread.pop() if unread else await receive()

            await application(scope, receive_again, send)

        return respond
