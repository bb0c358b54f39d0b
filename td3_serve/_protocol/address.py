"""Where a server listens."""

import os
import socket
import struct
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from td3_serve._shared.errors import UsageError

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORTS = {"tcp": 7733, "http": 80, "https": 443}
DEFAULT_URL = f"tcp://{DEFAULT_HOST}:{DEFAULT_PORTS['tcp']}"
_LONGEST_PATH = 107


@dataclass(frozen=True)
class Address:
    """`SCHEME://HOST:PORT`, where no host means loopback, or `unix://PATH`.

    A path that begins with @ is a name in Linux's abstract namespace, and has no file.
    """

    scheme: str
    host: str = ""
    port: int = 0
    path: str = ""

    @classmethod
    def parse(cls, url: str) -> "Address":
        scheme, _, rest = str(url).partition("://")
        if scheme.lower() == "unix" and rest.lstrip("@") and "\0" not in rest:
            path = rest if rest.startswith("@") else os.path.abspath(os.path.expanduser(rest))
            if len(os.fsencode(path)) > _LONGEST_PATH:
                raise UsageError(f"{path} is longer than a socket's {_LONGEST_PATH} bytes")
            return cls("unix", path=path)
        if "@" in rest:  # not repeated in the message: it may hold a secret
            raise UsageError("an address takes no user or password. Give a token instead")
        try:
            parts = urlsplit(str(url))
            if parts.path.strip("/") or parts.query or parts.fragment or not rest:
                raise ValueError
            usual = DEFAULT_PORTS[parts.scheme]
            port = usual if parts.port is None else parts.port
            host = (parts.hostname or DEFAULT_HOST).encode("idna").decode()
        except (ValueError, KeyError):
            raise UsageError(
                f"{url!r} is not an address such as {DEFAULT_URL}, unix:///tmp/td3.sock "
                f"or http://{DEFAULT_HOST}:8000"
            ) from None
        return cls(parts.scheme, host, port)

    @property
    def is_http(self) -> bool:
        return self.scheme in ("http", "https")

    @property
    def is_abstract(self) -> bool:
        return self.path.startswith("@")

    @property
    def authority(self) -> str:
        return f"{f'[{self.host}]' if ':' in self.host else self.host}:{self.port}"

    def resolve(self) -> tuple[socket.AddressFamily, Any]:
        """The family and socket address. IPv4 comes first, so that both ends agree on a name."""
        if self.path:
            return socket.AF_UNIX, f"\0{self.path[1:]}" if self.is_abstract else self.path
        found = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        family, _, _, _, target = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        return family, target

    def __str__(self) -> str:
        return f"{self.scheme}://{self.path or self.authority}"


def is_trusted_peer(connection: socket.socket) -> bool:
    """Whether the other end of a Unix socket belongs to this user, or to root."""
    credentials = struct.Struct("iII")  # process, user, group
    found = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, credentials.size)
    return credentials.unpack(found)[1] in (os.geteuid(), 0)
