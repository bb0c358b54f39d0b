"""What a replay reports, and in which order. docs/replay.md states each rule."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from td3_serve._logs.left_out import LeftOut, describe


class Rank(IntEnum):
    """From the likeliest cause of the other findings to the least likely."""

    sensors_disagree = -1
    unit_against_contract = 0
    unit_against_reference = 1
    setup = 2
    # In a closed loop, what goes wrong later may follow from what went wrong first.
    by_onset = 3
    comparison = 4
    remark = 5


@dataclass(frozen=True)
class Finding:
    element: str
    kind: str
    detail: str
    # Where to look, counted from 1; None if it concerns the whole log.
    row: int | None = None
    rank: Rank = Rank.by_onset
    # The first row that shows it, if that is not `row`.
    onset: int | None = None

    @property
    def begins(self) -> int:
        return self.onset or self.row or 1

    def reported(self) -> dict[str, Any]:
        return {"element": self.element, "kind": self.kind, "detail": self.detail, "row": self.row}


def ranked(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda each: (each.rank, each.begins))


def left_out_data(left_out: LeftOut, element: str) -> Iterator[Finding]:
    for each in left_out.reported():
        if each["could_be_data"]:
            yield Finding(element, "left_out", describe(each), rank=Rank.remark)


def counted_rows(count: int) -> str:
    return f"{count:,} row{'s' * bool(count != 1)}"
