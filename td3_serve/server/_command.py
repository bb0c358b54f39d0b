"""`td3 serve`: a server under the control of signals."""

import logging
import signal
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

from td3_serve._shared.errors import PolicyError, printable
from td3_serve.server._log import log
from td3_serve.server._server import Server


def run(start: Callable[[], Server]) -> None:
    """SIGHUP reloads. SIGTERM and SIGINT end it, once what is in flight has been answered."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.ERROR)
    log.setLevel(logging.INFO)
    signals: SimpleQueue[int] = SimpleQueue()
    for wanted in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(wanted, lambda number, _: signals.put(number))
    with start() as server:
        served = ", ".join(f"{name} ({each.backend})" for name, each in server.policies.items())
        for url in server.urls:
            print(printable(f"Serving {served} on {url}"), flush=True)
        while True:
            # A signal may reach another thread, and would not end an endless wait. A failed reload
            # has been logged.
            with suppress(Empty, PolicyError):
                if signals.get(timeout=0.2) != signal.SIGHUP:
                    return
                server.reload()
