"""A link that speaks the Open Inference Protocol, with binary tensors.

The standard library's client limits each read, not the whole call, and cannot be resumed.
"""

import json
import select
import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import quote

from td3_serve import _core
from td3_serve._client.http_reply import ReplyReader, length_in
from td3_serve._client.link import Endpoint, Link, RefusedError, Result, Task
from td3_serve._core import Fault, ProtocolError
from td3_serve._protocol.frame import FAULT, Frame, Kind, checksum_number
from td3_serve._shared.errors import listing


class _Response(NamedTuple):
    status: int
    document: Any
    tensors: bytes

    @property
    def complaint(self) -> str:
        said = self.document.get("error") if isinstance(self.document, dict) else None
        return str(said or f"the answer has the HTTP status {self.status}")


@contextmanager
def _understanding() -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise ProtocolError(f"the answer is not one of td3's ({error!r:.100})") from None


def _contract_frame(metadata: Any) -> Frame:
    checksum = checksum_number(metadata["td3.checksum"])
    return Frame(Kind.CONTRACT, 0, checksum, json.dumps(metadata).encode())


class HttpLink(Link):
    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self._route = ""
        # None while the socket is not connected.
        self._replies: ReplyReader | None = None
        self._sequence = 0
        # One call at a time is under way. Behind a late one, only the newest waits.
        self._running: Task[Frame] | None = None
        self._waiting: Task[Frame] | None = None
        self._reply: Frame | None = None

    def post(self, contract: _core.Contract, request: bytes) -> None:
        self._sequence += 1
        self._waiting, self._reply = self._infer(contract, request, str(self._sequence)), None
        self._advance(0)

    def reply(self, until: float) -> Frame | None:
        self._advance(until)
        reply, self._reply = self._reply, None
        return reply

    def _advance(self, until: float) -> None:
        while not self._reply:
            if not self._running:
                self._running, self._waiting = self._waiting, None
            if not self._running or not (reply := self._run(self._running, until)):
                return
            self._running = None
            if not self._waiting or reply.kind == Kind.CONTRACT:
                self._reply = reply

    def _dial(self) -> Task[ReplyReader]:
        endpoint = self._endpoint
        yield from self._connect()
        if endpoint.tls:
            self._socket = secured = endpoint.tls.wrap_socket(
                self._socket, server_hostname=endpoint.address.host, do_handshake_on_connect=False
            )
            try:
                yield from self._retry(secured.do_handshake, select.POLLIN)
            except ssl.SSLCertVerificationError as error:
                raise RefusedError(f"{error.verify_message}. Name its issuer in ca_file") from None
        return ReplyReader(partial(self._retry, self._socket.recv, select.POLLIN, 1 << 16))

    def _greet(self) -> Task[Frame]:
        self._replies = yield from self._dial()
        with _understanding():
            if (name := self._endpoint.policy) is None:
                names = (yield from self._get("/v2/models"))["models"]
                if len(names) != 1:
                    raise RefusedError(f"name one of the policies {listing(names)}")
                name = names[0]
            self._route = f"/v2/models/{quote(name, safe='', errors='replace')}"
            return _contract_frame((yield from self._get(f"{self._route}/contract"))["metadata"])

    def _get(self, route: str) -> Task[Any]:
        response = yield from self._call(f"GET {route}")
        if response.status != 200:
            raise RefusedError(response.complaint)
        return response.document

    def _infer(self, contract: _core.Contract, request: bytes, label: str) -> Task[Frame]:
        sizes = {"obs": contract.observation_size, "state_in": contract.state_size}
        document = {
            "id": label,
            "parameters": {"checksum": contract.checksum, "binary_data_output": True},
            "inputs": [
                {
                    "name": name,
                    "datatype": "FP32",
                    "shape": [1, size],
                    "parameters": {"binary_data_size": 4 * size},
                }
                for name, size in sizes.items()
                if size
            ],
        }
        text = json.dumps(document).encode()
        response = yield from self._call(f"POST {self._route}/infer", text, request)
        with _understanding():
            return self._as_frame(response, checksum_number(contract.checksum), label)

    def _as_frame(self, response: _Response, asked: int, label: str) -> Frame:
        document = response.document
        if response.status == 200:
            if document["id"] != label:
                raise ProtocolError("the answer is another request's")
            checksum = checksum_number(document["parameters"]["checksum"])
            return Frame(Kind.ACTION, 0, checksum, response.tensors)
        if response.status == 409:
            return _contract_frame(document["metadata"])
        if isinstance(document, dict) and "fault" in document:
            payload = FAULT.pack(Fault[document["fault"]], document.get("element", -1))
            return Frame(Kind.FAULT, 0, asked, payload)
        # A server that is full or ending may be there again before the deadline.
        raise (RefusedError if response.status < 500 else ConnectionError)(response.complaint)

    def _call(self, line: str, text: bytes = b"", tensors: bytes = b"") -> Task[_Response]:
        self._replies = replies = self._replies or (yield from self._dial())
        head = [f"{line} HTTP/1.1", f"Host: {self._endpoint.address.authority}"]
        if self._endpoint.token:
            head.append(f"Authorization: Bearer {self._endpoint.token}")
        if text:
            head.append(f"Inference-Header-Content-Length: {len(text)}")
            head.append(f"Content-Length: {len(text) + len(tensors)}")
        unsent = memoryview("\r\n".join([*head, "", ""]).encode() + text + tensors)
        while unsent:
            sent = yield from self._retry(self._socket.send, select.POLLOUT, unsent)
            unsent = unsent[sent:]
        status, headers, body, ends_connection = yield from replies.read()
        if ends_connection:  # as some proxies do after each reply
            self._socket.close()
            self._socket, self._replies = self._new_socket(), None
        split = length_in(headers, "inference-header-content-length")
        try:
            return _Response(status, json.loads(body[:split]), body[split:] if split else b"")
        except (ValueError, RecursionError):  # such as a proxy's page
            return _Response(status, None, b"")

    @staticmethod
    def _retry(call: Callable[..., Result], events: int, *arguments: Any) -> Task[Result]:
        while True:
            try:
                return call(*arguments)
            except BlockingIOError:
                awaited = events
            except ssl.SSLWantReadError:
                awaited = select.POLLIN
            except ssl.SSLWantWriteError:
                awaited = select.POLLOUT
            yield awaited
