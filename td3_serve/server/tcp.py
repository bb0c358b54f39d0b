"""Frames over TCP, with a thread per connection, so that a stalled client holds up no other."""

import contextlib
import socket
import socketserver
import threading
from dataclasses import replace
from typing import Any, Self

from td3_serve import frame
from td3_serve.address import DEFAULT_URL, Address
from td3_serve.errors import UsageError
from td3_serve.frame import Decoder, FrameError, Kind
from td3_serve.policy import Policy
from td3_serve.server.responder import Responder

MAX_CONNECTIONS = 256


def _converse(connection: socket.socket, responder: Responder) -> None:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    decoder = Decoder(responder.max_payload)
    try:
        while data := connection.recv(1 << 16):
            decoder.feed(data)
            while request := decoder.next():
                connection.sendall(responder.answer(request))
    except FrameError as error:
        connection.sendall(frame.encode(Kind.ERROR, 0, 0, str(error).encode()))


class _Listener(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    request_queue_size = 128

    def __init__(self, address: Address, policy: Policy) -> None:
        self._policy = policy
        self._connections: set[socket.socket] = set()
        self.address_family, target = address.resolve()
        super().__init__(target, socketserver.BaseRequestHandler)

    def verify_request(self, request: Any, client_address: Any) -> bool:
        if len(self._connections) < MAX_CONNECTIONS:
            self._connections.add(request)
            return True
        with contextlib.suppress(OSError):
            message = f"it is at its limit of {MAX_CONNECTIONS} connections"
            request.sendall(frame.encode(Kind.ERROR, 0, 0, message.encode()))
        return False

    def finish_request(self, request: Any, client_address: Any) -> None:
        with contextlib.suppress(OSError):  # the client went away
            _converse(request, Responder(self._policy))

    def shutdown_request(self, request: Any) -> None:
        self._connections.discard(request)
        super().shutdown_request(request)

    def server_close(self) -> None:
        for connection in self._connections.copy():
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        super().server_close()


class Server:
    """Serves a policy from background threads until `close`. Port 0 takes a free one."""

    def __init__(self, policy: Policy, *urls: str, insecure: bool = False) -> None:
        self._listeners: list[_Listener] = []
        self.urls: list[str] = []
        try:
            for url in urls or (DEFAULT_URL,):
                self._listen(Address.parse(url), policy, insecure)
        except BaseException:
            self.close()
            raise

    def _listen(self, address: Address, policy: Policy, insecure: bool) -> None:
        try:
            if not (insecure or address.is_loopback()):
                raise UsageError(
                    f"{address} is beyond loopback, and tcp:// has neither authentication nor "
                    "encryption. On a network that you trust, add --insecure"
                )
            listener = _Listener(address, policy)
        except OSError as error:
            raise UsageError(
                f"cannot listen on {address}: {error.strerror}. Choose another with --listen"
            ) from None
        threading.Thread(target=listener.serve_forever, args=(0.1,), daemon=True).start()
        self._listeners.append(listener)
        self.urls.append(str(replace(address, port=listener.socket.getsockname()[1])))

    def close(self) -> None:
        while self._listeners:
            listener = self._listeners.pop()
            listener.shutdown()
            listener.server_close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
