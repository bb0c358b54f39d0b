"""uvicorn in a thread."""

import asyncio
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import uvicorn
import uvloop

from td3_serve._protocol.address import Address
from td3_serve._shared.errors import UsageError
from td3_serve.server._hosts import HostRule
from td3_serve.server._http.admission import refusing_foreign_sites
from td3_serve.server._http.connection import GRACE_SECONDS, limited_protocol
from td3_serve.server._http.routes import application
from td3_serve.server._service import Service


def _give_way() -> None:
    """Steps go first where the processors are all busy. On Linux this holds for the one thread."""
    os.nice(10)


class HttpListener:
    def __init__(
        self,
        listening: socket.socket,
        address: Address,
        service: Service,
        certificate: str | os.PathLike[str] | None,
        key: str | os.PathLike[str] | None,
    ) -> None:
        self.address = address
        self._open: set[asyncio.Transport] = set()
        self._batches = ThreadPoolExecutor(1, "td3 batches", _give_way)
        routes = application(service, address.scheme, self._batches)
        if service.token is None:
            ip = listening.getsockname()[0]
            rule = HostRule(address.host, ip, address.port, service.allowed_hosts)
            routes = refusing_foreign_sites(routes, rule, service, address.scheme)
        config = uvicorn.Config(
            routes,
            http=limited_protocol(service, address.scheme, self._open),
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            date_header=False,
            timeout_keep_alive=int(service.limits.idle) + 1,
            timeout_graceful_shutdown=GRACE_SECONDS + 1,
            ssl_certfile=certificate,
            ssl_keyfile=key,
            ssl_keyfile_password="none",  # OpenSSL would ask for it on the terminal
        )
        try:
            config.load()
        except OSError as error:
            raise UsageError(
                f"cannot use the certificate {certificate} with the key {key or 'in it'}: {error}. "
                "They must be in PEM, belong together, and have no password"
            ) from None
        self._server = uvicorn.Server(config)
        listening = socket.socket(fileno=listening.detach())  # from here on, the loop closes it
        self._thread = threading.Thread(
            target=lambda: uvloop.run(self._serve(listening)), name=str(address), daemon=True
        )
        self._thread.start()

    @property
    def connections(self) -> int:
        return len(self._open)

    def stop(self) -> None:
        self._server.should_exit = True

    def join(self) -> None:
        self._thread.join()
        self._batches.shutdown(cancel_futures=True)

    async def _serve(self, listening: socket.socket) -> None:
        await self._server.serve([listening])
        for transport in self._open.copy():
            transport.abort()
        await asyncio.sleep(0)
