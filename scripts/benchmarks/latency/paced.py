"""A step in a control loop, which sleeps between its steps and so loses its caches."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import _contestants as native

from benchmarks.latency import files, steps
from benchmarks.latency.race import Before, Call, Condition, Contestant, Figures, race
from td3_serve import Policy
from td3_serve._shared.observation import Floats
from td3_serve.realtime import FixedRate

PERIOD = 0.02


@dataclass
class _Paced:
    """A Python contestant. `runner` is what `FixedRate.wait` prepares."""

    inner: Call
    runner: Any = None
    action: Any = None
    rate: FixedRate = field(default_factory=lambda: FixedRate(PERIOD))

    def time(self, rows: Floats, before: Before, /) -> list[int]:
        return self.inner.time(rows, partial(self.rate.wait, self.runner))


def _dummy_inference(peer: Call) -> SimpleNamespace:
    return SimpleNamespace(prepare=partial(peer.function, *peer.arguments))


def measure(path: Path, rows: Floats, effort: float) -> Figures:
    """The clock's own cost stays in, since a cold one cannot be told from a cold call."""
    # One of each for all conditions: where its weights happen to lie moves a time by a third.
    in_cpp, ours = native.td3(str(path)), steps.in_python(Policy(path, "native"))
    contestants: dict[str, Contestant] = {
        "c++ td3": native.Paced(in_cpp, PERIOD, native.Timed.step),
        "c++ td3 prepared": native.Paced(in_cpp, PERIOD, native.Timed.prepared_step),
        "c++ td3 prepare() itself": native.Paced(in_cpp, PERIOD, native.Timed.prepare),
        "python td3": _Paced(ours),
        "python td3 prepared": _Paced(ours, ours.kept),
    }
    for name, peer in files.runtimes(path, rows):
        contestants |= {name: _Paced(peer), f"{name} warmed": _Paced(peer, _dummy_inference(peer))}
    # A turn's first cycle is overdue, and does not sleep.
    figures = race(contestants, rows, Condition(max(1, round(10 * effort)), 20, warm_up=1))
    warm = {"c++ td3 warm": in_cpp, "python td3 warm": ours}
    return figures | race(warm, rows, Condition(max(1, round(100 * effort)), 250, 25))
