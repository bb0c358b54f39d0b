"""What may be wrong with the replayed actions, and with the logged ones."""

from collections.abc import Iterator, Sequence

import numpy as np

from td3_serve import _core
from td3_serve._replay.findings import Finding, Rank
from td3_serve._replay.statistics import RowCounts
from td3_serve._replay.steps import LoggedSteps
from td3_serve._shared.errors import listing
from td3_serve._shared.observation import Doubles, Floats


class ActionChecks:
    def __init__(self, contract: _core.Contract, largest_good: Doubles | float) -> None:
        """`largest_good` is how large each action became on a known-good log."""
        self._usual = np.abs(contract.check_actions).max(initial=0) or np.inf
        self._most = np.maximum(100 * self._usual, 2 * largest_good)
        self._is_open = ~np.isfinite(contract.action_high - contract.action_low)
        self._tally = RowCounts(2)

    def add(self, steps: LoggedSteps, actions: Floats, first_row: int) -> None:
        failed = np.isnan(actions[:, 0]) & np.isfinite(steps.observations).all(1) & steps.fresh
        runaway = ((np.abs(actions) > self._most) & self._is_open).any(1)
        self._tally.add(np.stack([failed, runaway], 1), first_row)

    def findings(self) -> Iterator[Finding]:
        details = {
            "no_action": "it computes NaN or infinity from finite observations",
            "runaway": f"an action is over 100 times any in its check vectors ({self._usual:.3g})",
        }
        for (kind, detail), count, first in zip(
            details.items(), self._tally.count, self._tally.first, strict=True
        ):
            if count:
                yield Finding("policy", kind, f"{detail}, on {count:,} rows", int(first) + 1)


class _Drift:
    """Whether a difference began far below what is allowed, and crept up to it."""

    def __init__(self) -> None:
        self.first_difference, self.agreeing_rows, self.is_gradual = 0.0, 0, False
        self._first_share, self._peak_share, self._has_parted = 0.0, 0.0, False

    def add(self, difference: Doubles, allowed: Doubles) -> None:
        if self._has_parted:
            return
        with np.errstate(all="ignore"):
            shares = np.where(difference > 0, difference / allowed, 0).max(1, initial=0)
        if not self.agreeing_rows:
            self._first_share, self.first_difference = shares[0], difference[0].max(initial=0)
        self._has_parted = bool((shares > 1).any())
        count = int((shares > 1).argmax()) if self._has_parted else len(shares)
        self.agreeing_rows += count
        self._peak_share = shares[:count].max(initial=self._peak_share)
        self.is_gradual = (
            self._has_parted
            and self.agreeing_rows >= 5
            and self._first_share < 0.1
            and shares[count] < 5 * self._peak_share
        )


class ActionComparison:
    """The logged actions against the replayed ones."""

    def __init__(
        self,
        contract: _core.Contract,
        numbers: Sequence[int],
        tolerance: float | None,
        carries_memory: bool,
        may_be_rounded: bool,
    ) -> None:
        """`carries_memory`: each row starts from the replay's own memory, not a recorded one."""
        self._numbers, self._tolerance = list(numbers), tolerance
        self._has_memory, self._drift = carries_memory, _Drift()
        self._may_drift = carries_memory and may_be_rounded
        widths = contract.action_high.astype(float) - contract.action_low
        self._half_range = widths[self._numbers] / 2
        self.largest, self._largest_late = np.zeros(len(numbers)), np.zeros(len(numbers))
        self._worst_row = np.zeros(len(numbers), int)
        self._last = np.full((1, len(numbers)), np.nan)
        self._rows = self._agrees_from = 0
        self._reach = 0.0

    @property
    def _allowed(self) -> Doubles:
        """An unbounded action's scale is the largest that any action has become."""
        scale = np.where(np.isfinite(self._half_range), self._half_range, self._reach)
        return 0.01 * scale if self._tolerance is None else np.full(len(scale), self._tolerance)

    @property
    def agrees(self) -> bool | None:
        """None if the log has no actions."""
        return bool((self.largest <= self._allowed).all()) if self._numbers else None

    def add(self, logged: Doubles, actions: Doubles) -> None:
        ours = actions[:, self._numbers]
        self._reach = max(self._reach, np.nan_to_num(np.abs(actions)).max())
        # Where we have no action, another finding says so. Where only the log has none, it differs.
        difference = np.nan_to_num(np.abs(logged - ours), nan=np.inf, posinf=np.inf)
        difference[np.isnan(ours)] = 0
        self._drift.add(difference, self._allowed)
        worse = difference.max(0) > self.largest
        self._worst_row[worse] = self._rows + difference.argmax(0)[worse]
        self.largest = np.maximum(self.largest, difference.max(0))
        for row in np.flatnonzero((difference > self._allowed).any(1))[-1:]:
            self._agrees_from = self._rows + int(row) + 1
        late = np.abs(logged - np.vstack([self._last, ours[:-1]]))
        self._largest_late = np.fmax(self._largest_late, np.fmax.reduce(late))
        self._last, self._rows = ours[-1:], self._rows + len(ours)

    def findings(self, names: Sequence[str]) -> Iterator[Finding]:
        differing = np.flatnonzero(self.largest > self._allowed)
        is_late = (self._largest_late <= self._allowed) & (self._rows > 2)
        if self._may_drift and self._drift.is_gradual:
            drifting = [i for i in differing if np.isfinite(self.largest[i]) and not is_late[i]]
            differing = np.setdiff1d(differing, drifting)
            if drifting:
                yield self._drifted(
                    [names[self._numbers[i]] for i in drifting], self.largest[drifting].max()
                )
        for i in differing:
            detail = f"the logged action differs by up to {self.largest[i]:.3g}"
            if not np.isfinite(self.largest[i]):
                detail = "the logged action is missing, NaN or infinite"
            elif is_late[i]:
                detail += ", but equals that of the row before: it is one step late"
            elif self._has_memory and 2 * self._agrees_from < self._rows:
                detail += (
                    f", but all agree from row {self._agrees_from + 1:,} on. The log may have "
                    "begun with the memory not empty"
                )
            row = int(self._worst_row[i]) + 1
            yield Finding(names[self._numbers[i]], "differs", detail, row, Rank.comparison)

    def _drifted(self, names: list[str], largest: float) -> Finding:
        detail = (
            f"the logged actions agree at first, to {self._drift.first_difference:.2g}, and then "
            f"drift apart by up to {largest:.3g}, in {listing(names, 3)}. Rounding in a log can "
            "grow like this through the policy's memory. Log 9 significant digits (%.9g), or "
            "replay a recording, which has the memory of each step"
        )
        return Finding("policy", "drift", detail, self._drift.agreeing_rows + 1, Rank.comparison)
