"""A server's life: its listeners, reloads and end."""

import atexit
import os
import threading
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Self

from td3_serve import _core
from td3_serve._protocol.address import DEFAULT_URL, Address
from td3_serve._protocol.limits import Limits
from td3_serve._protocol.tokens import choose_token
from td3_serve._runtime.policy import Policy
from td3_serve._shared.errors import PolicyError, UsageError
from td3_serve.server._binding import bound
from td3_serve.server._budget import MemoryBudget
from td3_serve.server._frames import FrameListener
from td3_serve.server._hosts import allowed_names
from td3_serve.server._repository import ModelRepository, Sources
from td3_serve.server._service import Service

File = str | os.PathLike[str] | None


def _expect_fitting(addresses: list[Address], spin: bool, certificate: File, key: File) -> None:
    schemes = {address.scheme for address in addresses}
    if "https" in schemes and not certificate:
        raise UsageError("https:// needs --certificate")
    if "https" not in schemes and (certificate or key):
        raise UsageError("a certificate needs an https:// address: no other is encrypted")
    if spin and "unix" not in schemes:
        raise UsageError("--spin needs a unix:// address, such as --listen unix:///tmp/td3.sock")


class Server:
    """Serves from background threads until `close`. The keywords are the flags of `td3 serve`.

    `policies` is a policy or its path, several of them, or a mapping from names to them. Port 0
    takes a free one, which `urls` then shows.
    """

    def __init__(
        self,
        policies: Sources,
        *urls: str,
        spin: bool = False,
        watch: bool = False,
        token: str | None = None,
        insecure: bool = False,
        allow_host: str | Iterable[str] = (),
        certificate: File = None,
        key: File = None,
        limits: Limits = Limits(),  # noqa: B008 (it is frozen)
    ) -> None:
        addresses = [Address.parse(url) for url in urls or (DEFAULT_URL,)]
        _expect_fitting(addresses, spin, certificate, key)
        # A spinning thread's client spins too.
        spinners = _core.Spinners(max(1, len(os.sched_getaffinity(0)) // 2)) if spin else None
        self._service = service = Service(
            ModelRepository(policies),
            limits,
            choose_token(token),
            spinners,
            allowed_names(allow_host),
            MemoryBudget(limits),
        )
        with ExitStack() as cleanup:
            protected = insecure or service.token is not None
            sockets = [cleanup.enter_context(bound(address, protected)) for address in addresses]
            cleanup.callback(self._finish)
            for listening, address in sockets:
                if address.is_http:
                    from td3_serve.server._http import listen

                    service.listeners.append(listen(listening, address, service, certificate, key))
                else:
                    service.listeners.append(FrameListener(listening, address, service))
            if watch:
                stop = threading.Event()
                watcher = threading.Thread(
                    target=service.repository.watch, args=(stop,), daemon=True
                )
                watcher.start()
                cleanup.callback(watcher.join)
                cleanup.callback(stop.set)
            self._cleanup = cleanup.pop_all()
        self._process = os.getpid()
        atexit.register(self.close)

    @property
    def urls(self) -> list[str]:
        return [str(listener.address) for listener in self._service.listeners]

    @property
    def policies(self) -> dict[str, Policy]:
        """By name, those that are being served now."""
        return {model.name: model.current.policy for model in self._service.repository}

    def reload(self) -> None:
        """Reads each file again, and swaps in those that have changed.

        Where a file cannot take over, its old policy keeps serving, and PolicyError says why.
        """
        if failures := [why for model in self._service.repository if (why := model.reload())]:
            raise PolicyError("; ".join(failures))

    def close(self) -> None:
        """Answers the requests that have begun to arrive, and ends."""
        atexit.unregister(self.close)
        if os.getpid() == self._process:  # a forked process must leave the sockets to its parent
            self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _finish(self) -> None:
        self._service.stopping.set()
        for listener in self._service.listeners:
            listener.stop()
        for listener in self._service.listeners:
            listener.join()
