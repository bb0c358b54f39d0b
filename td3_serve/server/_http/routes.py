"""The HTTP routes. docs/protocols.md describes them."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor
from importlib.metadata import version
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.exposition import choose_encoder
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from td3_serve._core import Fault
from td3_serve._protocol.tokens import admits_bearer
from td3_serve._runtime.summary import summarise
from td3_serve._shared.errors import PolicyError
from td3_serve.server._http import inference, reading
from td3_serve.server._http.admission import SHARE, within_budget
from td3_serve.server._http.metrics import ServerMetrics
from td3_serve.server._http.reading import BINARY_LENGTH, RequestError
from td3_serve.server._http.repeats import Repeats
from td3_serve.server._repository import Model
from td3_serve.server._service import Service

Handler = Callable[[Request], Awaitable[Response]]

# A request up to these is answered at once. A larger one queues for the one thread of batches.
_SMALL_BODY, _SMALL_BATCH = 1 << 15, 4


def _json(document: Any, status: int = 200, **headers: str) -> Response:
    return Response(json.dumps(document), status, headers, "application/json")


class _Routes:
    def __init__(self, service: Service, transport: str, batches: Executor) -> None:
        self._service, self._transport, self._batches = service, transport, batches
        self._version = version("td3")
        self.repeats = Repeats(service, transport)
        self._registry = CollectorRegistry()
        self._registry.register(ServerMetrics(service))
        ProcessCollector(registry=self._registry)

    def guarded(self, handler: Handler) -> Handler:
        async def check(request: Request) -> Response:
            offered = request.headers.get("authorization", "").encode("latin-1")
            if not admits_bearer(self._service.token, offered):
                raise RequestError("the token is wrong or missing", 401)
            return await handler(request)

        return check

    async def refuse(self, _: Request, error: Exception) -> Response:
        headers: dict[str, str] = {}
        if isinstance(error, HTTPException):
            headers.update(error.headers or {})
            error = RequestError(error.detail, error.status_code)
        if not isinstance(error, RequestError):
            error = RequestError("the request was cut short")
        self._service.refusals[self._transport] += not error.details
        if error.status == 401:
            headers["WWW-Authenticate"] = "Bearer"
        return _json({"error": str(error), **error.details}, error.status, **headers)

    async def live(self, _: Request) -> Response:
        return _json({"live": True})

    async def ready(self, _: Request) -> Response:
        is_ready = not self._service.stopping
        # The specification names this field "live", and KServe's own client reads "ready".
        return _json({"live": is_ready, "ready": is_ready}, 200 if is_ready else 503)

    async def server(self, _: Request) -> Response:
        extensions = ["binary_tensor_data"]
        return _json({"name": "td3", "version": self._version, "extensions": extensions})

    async def models(self, _: Request) -> Response:
        return _json({"models": [model.name for model in self._service.repository]})

    async def metrics(self, request: Request) -> Response:
        encode, kind = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(self._registry), headers={"Content-Type": kind})

    async def model_ready(self, request: Request) -> Response:
        return _json({"name": self._model(request).name, "ready": True})

    async def metadata(self, request: Request) -> Response:
        return _json(inference.describe(self._model(request)))

    async def contract(self, request: Request) -> Response:
        current = self._model(request).current
        return _json(summarise(current.policy)["contract"] | {"metadata": current.metadata})

    async def infer(self, request: Request) -> Response:
        model, body = self._model(request), await self._body(request)
        limits, start = self._service.limits, time.perf_counter()
        statistics = model.statistics[self._transport]
        encoding = request.headers.get("content-encoding", "identity").lower()
        is_plain = encoding == "identity"

        def read() -> reading.Request:
            plain = body if is_plain else reading.inflate(body, encoding, limits.body)
            return reading.read(plain, request.headers.get(BINARY_LENGTH), limits.batch)

        try:
            asked = read() if len(body) <= _SMALL_BODY and is_plain else None
            if asked and asked.rows <= _SMALL_BATCH:
                current = model.current
                reply = inference.answer(model, current, asked)
                self.repeats.learn(request.scope["path"], model, current, body, asked, reply)
            else:
                reply = await asyncio.get_running_loop().run_in_executor(
                    self._batches, lambda: inference.answer(model, model.current, asked or read())
                )
        except RequestError as error:
            if "fault" in error.details:
                statistics.add(time.perf_counter() - start, Fault[error.details["fault"]])
            raise
        statistics.add(
            time.perf_counter() - start, Fault.none, inference.warning_bits(reply.warning)
        )
        request.scope[SHARE].hold(len(reply.body))
        if reply.json_length is None:
            return Response(reply.body, media_type="application/json")
        headers = {BINARY_LENGTH: str(reply.json_length)}
        return Response(reply.body, headers=headers, media_type="application/octet-stream")

    def _model(self, request: Request) -> Model:
        try:
            model = self._service.repository.find(request.path_params["name"])
        except PolicyError as error:
            raise RequestError(str(error), 404) from None
        if request.path_params.get("version", inference.VERSION) != inference.VERSION:
            raise RequestError(f"each policy has only the version {inference.VERSION}", 404)
        return model

    async def _body(self, request: Request) -> bytes:
        def make_room(size: int) -> None:
            if size > (most := self._service.limits.body):
                raise RequestError(f"the body is past the limit of {most} bytes", 413)
            request.scope[SHARE].hold(size)

        make_room(int(request.headers.get("content-length", 0)))
        body = bytearray()
        async for part in request.stream():
            make_room(len(body) + len(part))
            body += part
        return bytes(body)


def application(service: Service, transport: str, batches: Executor) -> ASGIApp:
    routes = _Routes(service, transport, batches)
    guarded = routes.guarded
    table = []
    for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
        table += [
            Route(f"{model}/infer", guarded(routes.infer), methods=["POST"]),
            Route(model, guarded(routes.metadata)),
            Route(f"{model}/ready", guarded(routes.model_ready)),
            Route(f"{model}/contract", guarded(routes.contract)),
        ]
    table += [
        Route("/v2/health/live", routes.live),
        Route("/v2/health/ready", routes.ready),
        Route("/v2", guarded(routes.server)),
        Route("/v2/", guarded(routes.server)),  # as the protocol's OpenAPI file spells it
        Route("/v2/models", guarded(routes.models)),
        Route("/metrics", guarded(routes.metrics)),
    ]
    refusals = dict.fromkeys((RequestError, HTTPException, ClientDisconnect), routes.refuse)
    routed = Starlette(routes=table, exception_handlers=refusals)
    routed.router.redirect_slashes = False  # behind a proxy, it would name the wrong address
    return routes.repeats.ahead_of(within_budget(routed, service.budget))
