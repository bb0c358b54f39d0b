"""The lines of a log that are not replayed, and why."""

from collections import Counter
from enum import Enum
from typing import Any

# For each reason. The rest are only counted, so that memory stays flat.
_MOST_LISTED = 10_000


class Reason(Enum):
    """The words for it, and whether such a line could have been data."""

    empty = "empty", False
    title = "above the header", False
    comment = "a comment", False
    message = "a log message", False
    text = "text before or after the rows", False
    header = "the header again", False
    total = "a total", False
    no_action = "the last observation, which has no action", False

    empty_cells = "empty cells, which may be a row of missing values", True
    early_row = "numbers above the header", True
    numbered_header = "taken for the columns' numbers", True
    commented_row = "a row that is commented out", True
    not_numbers = "not a row of numbers", True
    labelled_total = "taken for a total, by its first cell", True
    cut_off = "cut off", True
    zero_bytes = "begins with zero bytes, where rows may have been", True

    def __init__(self, words: str, could_be_data: bool) -> None:
        self.words, self.could_be_data = words, could_be_data


def describe(entry: dict[str, Any], most: int = 20) -> str:
    """An entry of the report, such as "lines 1-3, 9 and 40 more: a comment"."""
    lines, count = entry["lines"], entry["count"]
    runs: list[list[int]] = []
    for line in lines:
        if runs and line == runs[-1][-1] + 1:
            runs[-1].append(line)
        else:
            runs.append([line])
    text = ", ".join(f"{run[0]}" + f"-{run[-1]}" * (len(run) > 1) for run in runs[:most])
    more = count - sum(map(len, runs[:most]))
    text += f" and {more:,} more" * bool(more)
    return f"line{'s' * (count > 1)} {text}: {entry['reason']}"


class LeftOut:
    def __init__(self) -> None:
        self._lines: dict[Reason, list[int]] = {}
        self._counts: Counter[Reason] = Counter()

    def add(self, line: int, reason: Reason) -> None:
        self._counts[reason] += 1
        if len(lines := self._lines.setdefault(reason, [])) < _MOST_LISTED:
            lines.append(line)

    def reported(self) -> list[dict[str, Any]]:
        return [
            {
                "reason": reason.words,
                "could_be_data": reason.could_be_data,
                "count": self._counts[reason],
                "lines": lines,
            }
            for reason, lines in sorted(self._lines.items(), key=lambda item: item[1][0])
        ]
