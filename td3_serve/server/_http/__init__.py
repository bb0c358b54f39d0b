"""The Open Inference Protocol. Only this part of the server needs more than NumPy."""

import os
import socket

from td3_serve._protocol.address import Address
from td3_serve._shared.libraries import require
from td3_serve.server._service import Listener, Service


def listen(
    listening: socket.socket,
    address: Address,
    service: Service,
    certificate: str | os.PathLike[str] | None,
    key: str | os.PathLike[str] | None,
) -> Listener:
    require("uvicorn", "httptools", "uvloop", "starlette", "prometheus_client")
    from td3_serve.server._http.listener import HttpListener

    tls = (certificate, key) if address.scheme == "https" else (None, None)
    return HttpListener(listening, address, service, *tls)
