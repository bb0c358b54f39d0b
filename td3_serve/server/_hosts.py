"""Keeps web pages away from a server that has no token.

A page can make its browser post to any address, which `Origin` shows. By pointing its own name at
127.0.0.1 (DNS rebinding) it can read the answers too, which `Host` shows.
"""

import ipaddress
import re
from collections.abc import Iterable
from contextlib import suppress

from td3_serve._protocol.address import DEFAULT_PORTS
from td3_serve._shared.errors import UsageError

_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w-]+(?:\.[\w-]+)*)\.?)(?::([0-9]{0,5}))?")


def _split(authority: str) -> tuple[str, int | None]:
    """The name is empty if this is no host and port."""
    found = _AUTHORITY.fullmatch(authority.lower())
    return (found[1] or found[2], int(found[3]) if found[3] else None) if found else ("", None)


def allowed_names(given: str | Iterable[str]) -> frozenset[str]:
    """As headers spell them, without their ports."""
    names = set()
    for text in [given] if isinstance(given, str) else given:
        name = ""
        with suppress(UnicodeError, AttributeError):
            name = _split(text.strip().encode("idna").decode())[0] or _split(f"[{text}]")[0]
        if not name:
            raise UsageError(f"--allow-host takes one name, such as robot.example, not {text!r}")
        names.add(name)
    return frozenset(names)


def _is_loopback(name: str) -> bool:
    try:
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False


class HostRule:
    """For one listener: the host that `--listen` named, and the address and port that it got."""

    def __init__(self, host: str, ip: str, port: int, allowed: frozenset[str]) -> None:
        self._own, self._port, self._allowed = {host.rstrip("."), ip}, port, allowed
        self._on_loopback = _is_loopback(ip)

    def objection(self, host: str | None, origin: str | None) -> str | None:
        """Why a request with these headers is refused, if it is."""
        name, port = _split(host or "")
        if self._on_loopback and host and not (name in self._allowed or self._is_own(name)):
            return self._refusal("Host", host, name)
        if origin is None:
            return None
        scheme, _, authority = origin.lower().partition("://")
        name, origins_port = _split(authority)
        # Another port of this machine is another site. Behind a proxy, Host has the proxy's.
        usual = DEFAULT_PORTS.get(scheme)
        is_own = self._is_own(name) and (origins_port or usual) in (self._port, port or usual)
        if scheme in ("http", "https") and (is_own or name in self._allowed):
            return None
        return self._refusal("Origin", origin, name)

    def _is_own(self, name: str) -> bool:
        return name in self._own or (self._on_loopback and _is_loopback(name))

    @staticmethod
    def _refusal(header: str, value: str, name: str) -> str:
        return (
            f"the {header} {value!r:.100} is foreign, and this server has no token. If it is "
            f"yours, such as a proxy's, start the server with --allow-host {name[:100] or 'NAME'}"
        )
