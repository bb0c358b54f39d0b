"""What all listeners of one server share."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Protocol

from td3_serve import _core
from td3_serve._protocol.address import Address
from td3_serve._protocol.limits import Limits
from td3_serve.server._budget import MemoryBudget
from td3_serve.server._repository import ModelRepository


@dataclass(frozen=True)
class Service:
    repository: ModelRepository
    limits: Limits
    token: str | None = field(repr=False)
    spinners: _core.Spinners | None
    allowed_hosts: frozenset[str]
    budget: MemoryBudget
    stopping: _core.Flag = field(default_factory=_core.Flag)
    listeners: list["Listener"] = field(default_factory=list)
    # Requests and connections that were turned away, by transport.
    refusals: Counter[str] = field(default_factory=Counter)


class Listener(Protocol):
    """It serves from its own threads until the service is stopping."""

    address: Address

    @property
    def connections(self) -> int: ...

    def stop(self) -> None:
        """Takes no more connections, and does not wait."""

    def join(self) -> None: ...
