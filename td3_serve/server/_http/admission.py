"""What may turn a request away on any route: the site that it is from, and its memory."""

import json
from functools import lru_cache

from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from td3_serve.server._budget import MemoryBudget
from td3_serve.server._hosts import HostRule
from td3_serve.server._http.reading import RequestError
from td3_serve.server._service import Service

# A body or reply up to this is not counted, so that uploads cannot crowd out a control loop.
_FREE_BYTES = 1 << 16
SHARE = "td3.share"


def refusing_foreign_sites(
    application: ASGIApp, rule: HostRule, service: Service, transport: str
) -> ASGIApp:
    @lru_cache(16)
    def objection(host: bytes | None, origin: bytes | None) -> str | None:
        return rule.objection(*(h if h is None else h.decode("latin-1") for h in (host, origin)))

    async def respond(scope: Scope, receive: Receive, send: Send) -> None:
        host = origin = None
        for name, value in scope["headers"]:
            # Given twice, either is a list, and so nobody's name.
            if name == b"host":
                host = value if host is None else b"%s, %s" % (host, value)
            elif name == b"origin":
                origin = value if origin is None else b"%s, %s" % (origin, value)
        if not (why := objection(host, origin)):
            return await application(scope, receive, send)
        service.refusals[transport] += 1
        refusal = Response(json.dumps({"error": why}), 403, media_type="application/json")
        await refusal(scope, receive, send)

    return respond


class Reservation:
    """One request's part of the budget: its body, and then its reply."""

    def __init__(self, budget: MemoryBudget) -> None:
        self._budget, self._held = budget, 0

    def hold(self, size: int) -> None:
        """Raises RequestError if the server has no room for that many bytes."""
        if size <= max(self._held, _FREE_BYTES):
            return
        if not self._budget.exchange(self._held, size):
            raise RequestError(
                f"unfinished requests are at their limit of {self._budget.most} bytes together. "
                "Try again later",
                503,
            )
        self._held = size

    def release(self) -> None:
        if self._held:
            self._budget.exchange(self._held, 0)


def within_budget(application: ASGIApp, budget: MemoryBudget) -> ASGIApp:
    """Gives each request its `scope[SHARE]`, until the client has taken the reply."""

    async def respond(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_in_pieces(message: Message) -> None:
            # uvicorn waits for the client between pieces, and would buffer a whole one unseen.
            body = message.get("body", b"")
            if len(body) <= _FREE_BYTES:
                return await send(message)
            for at in range(0, len(body), _FREE_BYTES):
                await send({**message, "body": body[at : at + _FREE_BYTES], "more_body": True})
            await send({**message, "body": b""})

        scope[SHARE] = share = Reservation(budget)
        try:
            await application(scope, receive, send_in_pieces)
        finally:
            share.release()

    return respond
