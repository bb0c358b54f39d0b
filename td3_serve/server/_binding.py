"""Listening sockets, and who may reach them."""

import errno
import fcntl
import ipaddress
import os
import socket
import stat
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from td3_serve._protocol.address import Address
from td3_serve._protocol.tokens import VARIABLE
from td3_serve._shared.errors import UsageError

_BACKLOG = 1024


def expect_protection(address: Address, target: Any, protected: bool) -> None:
    if not (protected or address.path or ipaddress.ip_address(target[0]).is_loopback):
        raise UsageError(
            f"{address} is beyond loopback, where anyone could use it. Give a token with "
            f"--token-file or {VARIABLE} or, on a network that you trust, add --insecure"
        )


def _remove_if_stale(path: Path) -> None:
    if not os.path.lexists(path):
        return
    if not stat.S_ISSOCK(path.lstat().st_mode):
        raise OSError(errno.EEXIST, "a file that is not a socket is there")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)  # a frozen server is alive too
        if probe.connect_ex(str(path)) != errno.ECONNREFUSED:
            raise OSError(errno.EADDRINUSE, "another server is using it")
    path.unlink()


def _lock_if_possible(folder: int) -> None:
    """Against two servers that find the same stale socket. A lock that lasts is not a server's."""
    for _ in range(100):
        try:
            return fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(0.01)
        except OSError:
            return


def _bind_file(listening: socket.socket, path: Path, cleanup: ExitStack) -> None:
    folder = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
    try:
        _lock_if_possible(folder)
        _remove_if_stale(path)
        os.fchmod(listening.fileno(), 0o600)  # the file is born with this mode
        listening.bind(str(path))
        listening.listen(_BACKLOG)
        ours = path.lstat()
    finally:
        os.close(folder)

    @cleanup.callback
    def remove() -> None:
        with suppress(OSError):
            if os.path.samestat(path.lstat(), ours):
                path.unlink()


@contextmanager
def bound(address: Address, protected: bool) -> Iterator[tuple[socket.socket, Address]]:
    """A listening socket, and its address with the port that it got."""
    with ExitStack() as cleanup:
        try:
            family, target = address.resolve()
            expect_protection(address, target, protected)
            listening = cleanup.enter_context(socket.socket(family, socket.SOCK_STREAM))
            if not address.path:
                listening.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # inherited
            if address.path and not address.is_abstract:
                _bind_file(listening, Path(address.path), cleanup)
            else:
                listening.bind(target)
                listening.listen(_BACKLOG)
        except OSError as error:
            raise UsageError(
                f"cannot listen on {address}: {error.strerror}. Choose another with --listen"
            ) from None
        port = 0 if address.path else listening.getsockname()[1]
        yield listening, replace(address, port=port)
