"""A link that carries frames: over TCP, or through the memory that a Unix socket hands over."""

import json
import os
import select
import socket
from contextlib import suppress

from td3_serve import _core
from td3_serve._client.link import Link, RefusedError, Task
from td3_serve._protocol.address import is_trusted_peer
from td3_serve._protocol.frame import Frame, Kind, checksum_of


class FrameLink(Link):
    def post(self, contract: _core.Contract, request: bytes) -> None:
        assert self.caller
        self.caller.post(Kind.STEP, checksum_of(contract), request)

    def reply(self, until: float) -> Frame | None:
        assert self.caller
        fields = self.caller.reply(until)
        if fields and fields[0] == Kind.ERROR:  # such as a connection that was idle for too long
            raise ConnectionError(f"the server says: {fields[3].decode(errors='replace')}")
        return Frame(*fields) if fields else None

    def _greet(self) -> Task[Frame]:
        endpoint = self._endpoint
        yield from self._connect()
        # An abstract name lies in no folder that would keep others from taking it.
        if endpoint.address.is_abstract and not is_trusted_peer(self._socket):
            raise RefusedError("the socket belongs to another user")
        is_local = endpoint.family == socket.AF_UNIX
        hello = {"policy": endpoint.policy, "token": None if is_local else endpoint.token}
        caller = _core.Caller(_core.socket_channel(self._socket.fileno(), server=False))
        with suppress(ConnectionError):  # a server that has turned us away has said why
            caller.post(Kind.HELLO, 0, json.dumps({k: v for k, v in hello.items() if v}).encode())
        while not (fields := caller.reply(0)):
            yield select.POLLIN
        contract = Frame(*fields)
        if contract.kind == Kind.ERROR:
            raise RefusedError(contract.payload.decode(errors="replace"))
        if contract.kind != Kind.CONTRACT:
            raise _core.ProtocolError(f"a frame of kind {contract.kind} came for the contract")
        if is_local:
            caller.post(Kind.SHARE, 0, b"")
            caller = _core.Caller((yield from self._shared_channel()))
        self.caller = caller
        return contract

    def _shared_channel(self) -> Task[_core.Channel]:
        while True:
            try:
                descriptors = socket.recv_fds(self._socket, 1, 1)[1]
                break
            except BlockingIOError:
                yield select.POLLIN
        if not descriptors:
            raise ConnectionError("the server gave no shared memory")
        try:
            return _core.shared_channel(self._socket.fileno(), descriptors[0], server=False)
        finally:
            os.close(descriptors[0])
