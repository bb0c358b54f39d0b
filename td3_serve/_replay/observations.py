"""What may be wrong with a log's observations, each seen beside the others."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from td3_serve import _core
from td3_serve._replay.findings import Finding, Rank, counted_rows
from td3_serve._replay.ranges import ACTIVE, SMALL, Range
from td3_serve._replay.statistics import ColumnStatistics, RowCounts
from td3_serve._shared.observation import Doubles

_LEAST_CONSTANT_ROWS, _LEAST_FROZEN_ROWS = 20, 50


class ObservationChecks:
    def __init__(self, contract: _core.Contract, known_good: ColumnStatistics | None) -> None:
        self.seen, self._known_good = ColumnStatistics(contract.observation_size), known_good
        self._terms = [slice(i, i + 1) for i in range(contract.observation_size)]
        for place in contract.observation_terms.values():
            self._terms[place] = [place] * (place.stop - place.start)
        self._contract = self._reference = None
        low, high = contract.observation_low.astype(float), contract.observation_high.astype(float)
        if np.isfinite([low, high]).any():
            self._contract = Range(low, high, is_sample=False)
        if known_good:
            empty = known_good.low > known_good.high
            low = np.where(empty, -np.inf, known_good.low)
            high = np.where(empty, np.inf, known_good.high)
            self._reference = Range(low, high, is_sample=True)
        self.ranges = [each for each in (self._reference, self._contract) if each]
        self._space = contract.observation_space_low, contract.observation_space_high
        self._latch_row = np.inf
        self._outside_space = RowCounts(contract.observation_size)

    def add(self, rows: Doubles, is_latched: NDArray[np.bool_] | None) -> None:
        if is_latched is not None and is_latched.any():
            self._latch_row = min(self._latch_row, self.seen.rows + int(is_latched.argmax()) + 1)
        for expected in self.ranges:
            expected.add(rows, self.seen.rows)
        low, high = self._space
        self._outside_space.add(np.isfinite(rows) & ((rows < low) | (rows > high)), self.seen.rows)
        self.seen.add(rows)

    def _stuck(self, i: int, name: str) -> Finding | None:
        seen, stretches = self.seen, self.seen.stretches
        length, value, width = stretches.length[i], stretches.value[i], seen.high[i] - seen.low[i]
        usual = self._known_good.stretches.length[i] if self._known_good else 0
        if length <= usual or any(each.low[i] == each.high[i] for each in self.ranges):
            return None
        if width == 0 and seen.rows - seen.non_finite.count[i] >= _LEAST_CONSTANT_ROWS:
            term = self._terms[i]
            may_be_command = not self._known_good and (seen.low[term] == seen.high[term]).all()
            rank = Rank.remark if may_be_command else Rank.by_onset
            return Finding(name, "stuck", f"is {seen.low[i]:.6g} on every row", rank=rank)
        is_varying = 2 * stretches.changes[i] > seen.rows - length
        # Not a value that it settled on, and not a limit that it ran into and left again.
        is_sudden = not abs(stretches.entry[i]) < 1e-4 * width
        is_limit = (
            value in (seen.low[i], seen.high[i])
            and value != 0
            and stretches.start[i] + length < seen.rows
        )
        if (
            length >= max(_LEAST_FROZEN_ROWS, 4 * usual)
            and is_varying
            and is_sudden
            and not is_limit
        ):
            return Finding(
                name,
                "stuck",
                f"stays at {value:.6g} for {counted_rows(length)}",
                int(stretches.start[i]) + 1,
            )
        return None

    def _stands_out_as_small(self, i: int, fills: Doubles) -> bool:
        """A robot at rest has many small elements, and an upright one has two in its gravity."""
        term = fills[self._terms[i]]
        term = term[~np.isnan(term)]
        is_odd = (term < SMALL).all() or 2 * (term >= ACTIVE).sum() > len(term) - 1
        return bool(is_odd and np.nanmedian(fills) >= ACTIVE)

    def _units(self, expected: Range | None, names: Sequence[str]) -> dict[int, Finding]:
        if not expected:
            return {}
        fills = expected.fills(self.seen)
        found = {
            i: each
            for i, name in enumerate(names)
            # A robot that has been let fall leaves its ranges in any unit.
            if (each := expected.unit(i, name, self.seen, fills[i]))
            and each.begins <= self._latch_row
        }
        if expected.is_sample:
            return found
        # One that is far too large makes the others look large, so that the calm ones look small.
        return {i: each for i, each in found.items() if fills[i] > 1} or {
            i: each for i, each in found.items() if self._stands_out_as_small(i, fills)
        }

    def _outside(self, expected: Range | None, names: Sequence[str]) -> dict[int, Finding]:
        return {
            i: each
            for i, name in enumerate(names)
            if expected and (each := expected.outside(i, name, self.seen))
        }

    def _is_excused(self, i: int, finding: Finding, suspects: set[int]) -> bool:
        """From a finding against the contract, since the known-good log fits that no better."""
        if not (self._known_good and self._reference and self._contract):
            return False
        good, contract = self._known_good, self._contract
        if finding.kind == "unit" and contract.fills(self.seen)[i] < SMALL:
            return bool(self._reference.fills(self.seen)[i] >= SMALL)
        leaves = good.low[i] < contract.low[i] or good.high[i] > contract.high[i]
        return bool(leaves) and i not in suspects

    def _count_by(self, row: int, i: int, findings: dict[int, Finding]) -> int:
        """How many of the findings in the term of element `i` have begun by that row."""
        term = self._terms[i]
        return sum(
            term.start <= j < term.stop and each.begins <= row for j, each in findings.items()
        )

    def _off_range(self, names: Sequence[str], stuck: dict[int, Finding]) -> dict[int, Finding]:
        """At most one finding for each element."""
        units, outside = self._units(self._reference, names), self._outside(self._reference, names)
        suspects = {*units, *outside}
        firm_units, firm_outside = (
            {i: each for i, each in found.items() if not self._is_excused(i, each, suspects)}
            for found in (self._units(self._contract, names), self._outside(self._contract, names))
        )
        outside = firm_outside | outside
        others = {i: each for i, each in outside.items() if i not in units | firm_units}
        frozen = [each for each in stuck.values() if each.row]
        first = min((each.begins for each in [*outside.values(), *frozen]), default=1)
        # Once a robot is upset, some of its elements grow by a unit's factor by chance. What is
        # off from the first row on, such as another command, is no sign of that.
        later = [each.begins for each in [*others.values(), *frozen] if each.begins > 1]
        upset = max(min(later, default=np.inf), first + 1)
        units = {
            i: each
            for i, each in units.items()
            if each.begins < upset
            and self._count_by(each.begins, i, others) <= self._count_by(each.begins, i, units)
        }
        return outside | units | firm_units

    def findings(self, names: Sequence[str]) -> Iterator[Finding]:
        non_finite = self.seen.non_finite
        for i in np.flatnonzero(non_finite.count).tolist():
            detail = f"is missing, NaN or infinite on {counted_rows(non_finite.count[i])}"
            yield Finding(names[i], "non_finite", detail, int(non_finite.first[i]) + 1)
        stuck = {i: each for i, name in enumerate(names) if (each := self._stuck(i, name))}
        yield from stuck.values()
        off_range = self._off_range(names, stuck)
        yield from (each for _, each in sorted(off_range.items()))
        yield from self._beyond_the_space(names, off_range)

    def _beyond_the_space(
        self, names: Sequence[str], off_range: dict[int, Finding]
    ) -> Iterator[Finding]:
        """Unless a wrong unit explains it. A real sensor may also pass a simulator's clip."""
        (low, high), tally, good = self._space, self._outside_space, self._known_good
        for i in np.flatnonzero(tally.count).tolist():
            is_usual = (
                good and i not in off_range and (good.low[i] < low[i] or good.high[i] > high[i])
            )
            if not (is_usual or (i in off_range and off_range[i].kind == "unit")):
                detail = (
                    f"is outside the env's space, {low[i]:.4g} to {high[i]:.4g}, on "
                    f"{counted_rows(tally.count[i])}"
                )
                yield Finding(names[i], "outside_space", detail, int(tally.first[i]) + 1)
