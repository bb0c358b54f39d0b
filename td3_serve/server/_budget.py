"""The bytes that unfinished HTTP requests hold, on all of a server's addresses together."""

import threading

from td3_serve._protocol.limits import Limits

_LEAST_BYTES, _LEAST_BODIES = 128 << 20, 4


class MemoryBudget:
    """Any thread may use it."""

    def __init__(self, limits: Limits) -> None:
        self.most = max(_LEAST_BYTES, _LEAST_BODIES * limits.body)
        self.held = 0
        self._lock = threading.Lock()

    def exchange(self, had: int, wanted: int) -> bool:
        """Changes one request's share, if there is room. One that is alone always has room."""
        with self._lock:
            others = self.held - had
            if wanted > had and others and others + wanted > self.most:
                return False
            self.held = others + wanted
            return True
