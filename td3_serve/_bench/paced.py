"""`td3 bench --rate`: steps at a control loop's pace, in a thread that asks to be real-time."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from typing import Any

from td3_serve import realtime
from td3_serve._runtime.runner import Runner

_PRIORITY = 80


def _ask(helper: Callable[[], None]) -> str:
    try:
        helper()
    except realtime.RealTimeError as error:
        return str(error)
    return "ok"


def run_paced(
    rate: float, cycles: int, cycle: Callable[[int], None], runner: Runner | None = None
) -> dict[str, Any]:
    """Call `cycle` with each number in turn. Reports what was granted, and the loop's jitter."""
    loop, stop = realtime.FixedRate(1 / rate), Event()

    def work() -> dict[str, str]:
        granted = {
            "lock_memory": _ask(realtime.lock_memory),
            "priority": _ask(lambda: realtime.set_priority(_PRIORITY)),
            "affinity": _ask(lambda: realtime.set_affinity([max(os.sched_getaffinity(0))])),
        }
        for number in range(cycles):
            if stop.is_set():
                break
            loop.wait(runner)
            cycle(number)
        return granted

    with ThreadPoolExecutor(1) as pool:
        try:
            granted = pool.submit(work).result()
        finally:
            stop.set()
    jitter = loop.jitter
    late = {f"{name}_us": 1e6 * getattr(jitter, name) for name in ("median", "p99", "max")}
    return {"rate_hz": rate, "real_time": granted, "jitter": late | {"missed": jitter.missed}}
