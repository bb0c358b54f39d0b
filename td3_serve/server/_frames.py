"""Frames over TCP and Unix sockets. Each connection has a thread, which answers steps in C++."""

import json
import os
import socket
import threading
import time
from contextlib import suppress

from td3_serve import _core
from td3_serve._core import ProtocolError
from td3_serve._protocol.address import Address, is_trusted_peer
from td3_serve._protocol.frame import Frame, Kind
from td3_serve._protocol.tokens import admits
from td3_serve._shared.errors import PolicyError
from td3_serve.server._log import log
from td3_serve.server._repository import Model, Version
from td3_serve.server._service import Service

_HELLO_SECONDS = 5.0
# Shared memory leaves room for the policy to grow in a reload. Pages that nothing touches are free.
_LEAST_SHARED = 1 << 18


def _step_bytes(version: Version) -> int:
    contract = version.contract
    return 4 * (max(contract.observation_size, contract.action_size) + contract.state_size)


class _Conversation:
    def __init__(self, connection: socket.socket, transport: str, service: Service) -> None:
        self._socket, self._transport, self._service = connection, transport, service
        self._channel = _core.socket_channel(connection.fileno(), server=True)
        self._channel.max_payload = _core.small_payload
        self._may_share = transport == "unix"

    def run(self) -> None:
        try:
            if model := self._admit():
                self._serve(model)
        except (ProtocolError, PolicyError) as error:
            self.refuse(str(error))
            self._linger()
        except OSError:
            pass  # the client went away

    def refuse(self, why: str) -> None:
        self._service.refusals[self._transport] += 1
        with suppress(OSError, ProtocolError):
            self._channel.send(Kind.ERROR, 0, 0, why.encode(errors="replace"))

    def _linger(self) -> None:
        """Closing on unread bytes would reset the connection, and could take the error along."""
        end = time.monotonic() + 0.5
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)
            self._socket.settimeout(0.5)
            while self._socket.recv(1 << 16) and time.monotonic() < end:
                pass

    def _admit(self) -> Model | None:
        service = self._service
        is_local = self._transport == "unix"
        if is_local and not is_trusted_peer(self._socket):
            raise ProtocolError("only the socket's owner may connect")
        patience = min(_HELLO_SECONDS, service.limits.stall)
        if not (fields := _core.Session(patience, patience, service.stopping).next(self._channel)):
            return None
        if fields[0] != Kind.HELLO:
            raise ProtocolError(f"the first frame must be a hello, not of the kind {fields[0]}")
        try:
            hello = json.loads(fields[3] or b"{}")
            name, token = hello.get("policy"), hello.get("token")
        except (ValueError, AttributeError, RecursionError):
            raise ProtocolError("a hello must hold a JSON object") from None
        if not (is_local or admits(service.token, token)):
            raise ProtocolError("the token is wrong or missing")
        return service.repository.find(name)

    def _serve(self, model: Model) -> None:
        limits, statistics = self._service.limits, model.statistics[self._transport]
        session = _core.Session(limits.idle, limits.stall, self._service.stopping)

        def report(error: BaseException | None) -> None:
            log.error("the back end of %r failed: %r", model.name, error)

        while True:
            version = model.current
            core = version.policy._loaded.core
            fields = session.answer_steps(self._channel, core, version.retired, statistics, report)
            if not fields:
                return
            if not version.retired:  # or else the frame stays for the new version
                self._channel.pop()
                self._answer(Frame(*fields), version)

    def _answer(self, request: Frame, version: Version) -> None:
        # A step that is meant for another policy is told which one is here, and gets no action.
        if request.kind in (Kind.HELLO, Kind.STEP):
            reply = version.checksum, version.contract_json
            self._channel.send(Kind.CONTRACT, request.sequence, *reply)
        elif request.kind == Kind.SHARE and self._may_share:
            self._share(2 * max(_LEAST_SHARED, len(version.contract_json), _step_bytes(version)))
        else:
            raise ProtocolError(f"a request cannot have the kind {request.kind}")

    def _share(self, size: int) -> None:
        memory = _core.make_shared_memory(size)
        try:
            shared = _core.shared_channel(
                self._socket.fileno(), memory, server=True, spinners=self._service.spinners
            )
            socket.send_fds(self._socket, [b"\0"], [memory])
        finally:
            os.close(memory)
        shared.max_payload = self._channel.max_payload
        self._channel, self._may_share = shared, False


class FrameListener:
    def __init__(self, listening: socket.socket, address: Address, service: Service) -> None:
        self.address, self._listening, self._service = address, listening, service
        self._threads: set[threading.Thread] = set()
        self._acceptor = threading.Thread(target=self._accept, name=str(address), daemon=True)
        self._acceptor.start()

    @property
    def connections(self) -> int:
        return len(self._threads)

    def stop(self) -> None:
        with suppress(OSError):
            self._listening.shutdown(socket.SHUT_RD)  # on Linux, this ends a wait in accept

    def join(self) -> None:
        self._acceptor.join()
        for thread in self._threads.copy():
            thread.join()

    def _accept(self) -> None:
        while not self._service.stopping:
            try:
                self._start(self._listening.accept()[0])
            except (OSError, RuntimeError) as error:  # out of descriptors or threads, for now
                if not self._service.stopping:
                    log.error("%s cannot take a connection: %s", self.address, error)
                    time.sleep(0.5)

    def _start(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        most = self._service.limits.connections
        if self.connections >= most:
            with connection:
                conversation = _Conversation(connection, self.address.scheme, self._service)
                conversation.refuse(f"the server is at its limit of {most} connections")
            return
        thread = threading.Thread(target=self._converse, args=(connection,), daemon=True)
        self._threads.add(thread)
        try:
            thread.start()
        except RuntimeError:
            self._threads.discard(thread)
            connection.close()
            raise

    def _converse(self, connection: socket.socket) -> None:
        try:
            with connection:
                _Conversation(connection, self.address.scheme, self._service).run()
        finally:
            self._threads.discard(threading.current_thread())
