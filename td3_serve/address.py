"""Where a server listens."""

import ipaddress
import socket
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from td3_serve.errors import UsageError

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 7733
DEFAULT_URL = f"tcp://{DEFAULT_HOST}:{DEFAULT_PORT}"


@dataclass(frozen=True)
class Address:
    """`tcp://HOST:PORT`. Without a host it is loopback."""

    host: str
    port: int

    @classmethod
    def parse(cls, url: str) -> "Address":
        try:
            parts = urlsplit(url)
            port = DEFAULT_PORT if parts.port is None else parts.port
            if parts.scheme != "tcp" or parts.path.strip("/") or parts.query or parts.username:
                raise ValueError
        except ValueError:
            raise UsageError(f"{url!r} is not an address such as {DEFAULT_URL}") from None
        return cls(parts.hostname or DEFAULT_HOST, port)

    def resolve(self) -> tuple[socket.AddressFamily, Any]:
        """The family and socket address. IPv4 comes first, so that both ends agree on a name."""
        found = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        family, _, _, _, target = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        return family, target

    def is_loopback(self) -> bool:
        return ipaddress.ip_address(self.resolve()[1][0]).is_loopback

    def __str__(self) -> str:
        return f"tcp://{f'[{self.host}]' if ':' in self.host else self.host}:{self.port}"
