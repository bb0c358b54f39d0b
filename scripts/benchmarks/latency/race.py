"""Contestants take short turns, so that all of them meet the same noise."""

import gc
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from time import perf_counter_ns
from typing import Any, Protocol

import numpy as np

from td3_serve._shared.observation import Floats

Before = Callable[[], object] | None
# For each contestant, microseconds by statistic.
Figures = dict[str, dict[str, float]]


class Contestant(Protocol):
    @property
    def action(self) -> Any:
        """The last call's."""

    def time(self, rows: Floats, before: Before, /) -> list[int]:
        """Nanoseconds for a call on each row. `before` runs ahead of each, untimed."""


@dataclass
class Call:
    """A Python contestant. Its input is put into `buffer` before the clock starts."""

    buffer: Floats
    function: Callable[..., Any]
    arguments: tuple[Any, ...] = ()
    # Where the function leaves the action, if it does not return it.
    out: Floats | None = None
    # What the function works on, and must outlive it.
    kept: Any = None
    action: Any = None

    def time(self, rows: Floats, before: Before, /) -> list[int]:
        function, arguments, now, times = self.function, self.arguments, perf_counter_ns, []
        for row in rows:
            if before:
                before()
            self.buffer[...] = row
            now()  # so that the clock's own code is in the cache
            start = now()
            result = function(*arguments)
            times.append(now() - start)
        self.action = result if self.out is None else self.out
        return times


@dataclass(frozen=True)
class Condition:
    turns: int
    calls: int
    # Calls at the start of a turn that are not counted: they bring the contestant's memory back.
    warm_up: int
    before: Before = None


class DisagreementError(Exception):
    pass


def expect_agreement(
    name: str, contestant: Contestant, rows: Floats, expected: Any, tolerance: float
) -> None:
    for row, wanted in zip(rows, expected, strict=True):
        contestant.time(row[None], None)
        error = np.abs(np.asarray(contestant.action).reshape(wanted.shape) - wanted).max()
        if not error <= tolerance:
            raise DisagreementError(f"{name} is off by {error:.3g}, where {tolerance:.3g} may be")


def race(contestants: Mapping[str, Contestant], rows: Floats, condition: Condition) -> Figures:
    """In each turn all get the same rows, in an order that is drawn anew."""
    times: dict[str, list[int]] = {name: [] for name in contestants}
    length, random = condition.warm_up + condition.calls, np.random.default_rng(0)
    gc.collect()
    gc.disable()
    try:
        for turn in range(condition.turns):
            block = rows[np.arange(turn * length, (turn + 1) * length) % len(rows)]
            for name in random.permutation(list(contestants)):
                times[name] += contestants[name].time(block, condition.before)[condition.warm_up :]
    finally:
        gc.enable()
    shares = {"median": 50, "p99": 99, "p99.9": 99.9, "max": 100}
    return {
        name: {key: float(np.percentile(taken, share)) / 1000 for key, share in shares.items()}
        for name, taken in times.items()
    }


def fastest(candidates: list[Contestant], rows: Floats, condition: Condition) -> Contestant:
    """Of several ways to run a peer, the one with the lowest median."""
    figures = race({str(i): each for i, each in enumerate(candidates)}, rows, condition)
    return candidates[int(min(figures, key=lambda name: figures[name]["median"]))]
