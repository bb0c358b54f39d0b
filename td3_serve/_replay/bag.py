"""A ROS bag as a stream of steps."""

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from td3_serve import _core
from td3_serve._logs.left_out import LeftOut
from td3_serve._replay.findings import Finding, Rank, counted_rows
from td3_serve._replay.statistics import RowCounts
from td3_serve._replay.steps import LoggedSteps
from td3_serve._ros.layout import PolicyLayout
from td3_serve._ros.sampling import Sample, Sampler
from td3_serve._shared.errors import listing
from td3_serve._shared.observation import Doubles

if TYPE_CHECKING:
    from td3_serve._ros.bags.bag import Bag

# Seconds after a controller starts, in which it may blend its commands with the robot's pose.
_BLEND = 1.0


class BagOptions(NamedTuple):
    topics: Sequence[str] = ()
    max_age: float | None = None


class BagSource:
    matched_by = "kind"

    def __init__(self, bag: "Bag", contract: _core.Contract, options: BagOptions | None) -> None:
        topics, max_age = options or BagOptions()
        self._bag, self._contract, self._layout = bag, contract, PolicyLayout.of(contract)
        self._sampler = sampler = Sampler(bag, self._layout, topics)
        self._max_age = self._layout.usual_max_age if max_age is None else max_age
        self.topics = {name: list(map(str, each)) for name, each in sampler.sources.items() if each}
        self.logged_actions = list(range(contract.action_size)) if sampler.commands else []
        self.interval = sampler.commands.interval if sampler.commands else None
        self.carries_memory = contract.state_size > 0
        self.episode_columns = self.topics.get("action", [])
        self.findings: list[Finding] = []
        self.notes: list[str] = []
        self.left_out = LeftOut()
        self._stale, self._oldest = (
            RowCounts(len(self._layout.terms)),
            np.zeros(len(self._layout.terms)),
        )
        self._stale_from = np.full(len(self._oldest), np.inf)
        self._started, self.compared_rows = -math.inf, 0

    def off_pace(self, agrees: bool | None) -> Finding | None:
        if agrees or not self.interval or self._sampler.is_in_step:
            return None
        detail = (
            f"its commands change every {self.interval:.3g} s, but the policy's period is "
            f"{self._layout.period:g} s, so they cannot be compared with its actions"
        )
        return Finding(self.episode_columns[0], "period", detail, rank=Rank.setup)

    def _sent(self, sample: Sample) -> Doubles | None:
        self._started = sample.time if sample.starts else self._started
        is_compared = sample.sent and sample.time - self._started >= _BLEND
        return sample.action if is_compared else None

    def __iter__(self) -> Iterator[LoggedSteps]:
        rows, start, none = 0, math.nan, np.full(len(self.logged_actions), np.nan)
        for piece in self._sampler.pieces():
            ages, sent = np.array([each.ages for each in piece]), list(map(self._sent, piece))
            start = start if rows else piece[0].time
            times = np.array([[each.time - start] for each in piece])
            self._stale.add(is_stale := ages > self._max_age, rows)
            self._oldest = np.maximum(self._oldest, ages.max(0))
            self._stale_from = np.minimum(
                self._stale_from, np.where(is_stale, times, np.inf).min(0)
            )
            rows += len(piece)
            has_action = np.array([each is not None for each in sent])
            self.compared_rows += int((has_action & ~is_stale.any(1)).sum())
            yield LoggedSteps(
                np.array([each.observation for each in piece]),
                np.array([none if each is None else each for each in sent]),
                np.array([each.starts for each in piece]),
                has_action,
                is_stale=np.asarray(is_stale.any(1)),
            )
        self.findings = list(self._findings())
        self.notes = list(self._sampler.notes())
        if self.compared_rows:
            self.notes.append(f"The commands were compared on {counted_rows(self.compared_rows)}")

    def _findings(self) -> Iterator[Finding]:
        for term, kind, detail in self._sampler.imu_faults(self._contract.is_legged):
            yield Finding(term, kind, detail, rank=Rank.sensors_disagree)
        for i in np.flatnonzero(self._stale.count).tolist():
            name = self._layout.terms[i].name
            detail = (
                f"{' or '.join(self.topics[name])} is up to {self._oldest[i]:.3g} s old, and over "
                f"--max-age {self._max_age:g} on {counted_rows(self._stale.count[i])}, first at "
                f"{self._stale_from[i]:.2f} s"
            )
            yield Finding(name, "stale", detail, int(self._stale.first[i]) + 1)
        if self._sampler.commands and not self.compared_rows:
            detail = (
                "no command was compared: each is in a stale row, or in the first "
                f"{_BLEND:g} s after the controller started"
            )
            yield Finding(self.episode_columns[0], "left_out", detail, rank=Rank.remark)
        if cut := self._bag.cut_files:
            detail = f"{listing(cut)} is cut off or damaged, and was read up to there"
            yield Finding("bag", "left_out", detail, rank=Rank.remark)

    def without_consequences(self, findings: list[Finding]) -> list[Finding]:
        """A stale term stands still, and so does a velocity command that nobody changes."""
        names = self._contract.observation_names or []
        still = {
            name
            for term, stale in zip(self._layout.terms, self._stale.count, strict=True)
            if stale or term.kind == "velocity_command"
            for name in names[term.place]
        }
        return [each for each in findings if each.kind != "stuck" or each.element not in still]
