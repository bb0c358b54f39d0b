"""A server's limits. They are apart from it, so that `--help` shows them without loading it."""

import math
from dataclasses import dataclass, fields
from numbers import Integral, Real

from td3_serve._shared.errors import UsageError


@dataclass(frozen=True)
class Limits:
    """What clients may ask of a server."""

    # On each address.
    connections: int = 256
    # Rows, and bytes of the body, in one HTTP request.
    batch: int = 4096
    body: int = 16 << 20
    # Seconds that a connection may be silent, and that one request and its reply may take.
    idle: float = 300.0
    stall: float = 30.0

    def __post_init__(self) -> None:
        for limit in fields(self):
            value, kind = getattr(self, limit.name), Integral if limit.type is int else Real
            if not (isinstance(value, kind) and 0 < float(value) < math.inf):
                raise UsageError(f"the limit {limit.name!r} cannot be {value!r}")
