"""Finds a text log's header among its first records, and from it the log's columns."""

import re
from dataclasses import dataclass
from itertools import islice, pairwise
from statistics import mode

from td3_serve._logs.cells import count_numbers, is_list, is_missing, list_items
from td3_serve._logs.columns import is_clock
from td3_serve._logs.log import MAX_COLUMNS, MAX_NAME
from td3_serve._logs.records import PLAIN_COMMENT, Known, Record
from td3_serve._shared.errors import UsageError


@dataclass(frozen=True)
class TextFormat:
    delimiter: str
    # The header's line, or 0 if there is none.
    header_line: int
    # One for each cell of a row. Empty where it has none.
    names: list[str]
    # The length of the list in a cell, by the cell's place.
    lists: dict[int, int]
    # The first rows, as far as they can be told from other lines without the policy.
    rows: list[list[str]]
    # How many of a row's cells usually hold a number.
    numbers: int

    @property
    def places(self) -> list[tuple[int, int]]:
        """For each column, its cell and its place in that cell's list."""
        return [(i, k) for i in range(len(self.names)) for k in range(self.lists.get(i, 1))]

    @property
    def columns(self) -> list[str]:
        return [
            f"{self.names[i]}.{k}" if self.names[i] and self.lists.get(i, 1) > 1 else self.names[i]
            for i, k in self.places
        ]


def as_names(cells: list[str], delimiter: str) -> list[str]:
    """NumPy and ROS write the header as a comment."""
    names = [cells[0].lstrip().lstrip("#%/").strip(), *(cell.strip() for cell in cells[1:])]
    if delimiter == " " and re.search("[,;]", line := " ".join(names)):
        names = [name.strip() for name in re.split("[,;]", line)]  # savetxt's data has spaces
    elif delimiter == " " and not names[0]:
        del names[0]
    return [name[:MAX_NAME] for name in names]


def filled_width(cells: list[str]) -> int:
    return next((i for i in range(len(cells), 0, -1) if cells[i - 1].strip()), 0)


def _is_numbered(cells: list[str]) -> bool:
    """Whether it ends in 0, 1, 2, ... or 1, 2, 3, ..., with no other number."""
    count = count_numbers(cells)
    return count > 2 and cells[-count:] in [
        [str(first + i) for i in range(count)] for first in (0, 1)
    ]


def _count_words(cells: list[str]) -> int:
    return sum(not (is_missing(cell) or count_numbers([cell])) for cell in cells)


def _header(
    records: list[Record], lines: list[str], is_row: list[bool], delimiter: str, known: Known
) -> tuple[int, list[str]] | None:
    """Its place among the records, and its names."""
    start = is_row.index(True)
    first = [cell.strip() for cell in records[start][1]]
    candidates = {
        i: as_names(cells, delimiter)
        for i, (_, cells) in enumerate(records[: start + 20])
        if not is_row[i] and _count_words(cells)
    }
    scores = {i: known(names) for i, names in candidates.items()}
    if any(scores.values()):
        best = max(scores, key=scores.__getitem__)
        return best, candidates[best]
    is_first = start == 0 or not first[0].isdecimal()
    has_fractions = any("." in "".join(cells) for _, cells in records[start + 1 :])
    if is_first and has_fractions and _is_numbered(first):
        return start, first  # what pandas writes for columns without names
    filled, has_row_names = filled_width(first), lines[records[start][0] - 1].startswith('"1"')
    for i, names in candidates.items():
        fits = filled - has_row_names <= len(names) <= len(first) + 1
        if i < start and fits and 2 * _count_words(names) >= filled:
            return i, names
    return None


def _rises(cells: list[str]) -> bool:
    try:
        return all(a < b for a, b in pairwise(map(float, cells)))
    except ValueError:
        return False


def _has_row_names(names: list[str], rows: list[list[str]], lines: list[str], known: Known) -> bool:
    """R puts them before each row, and has no name for them in the header.

    A header may as well lack its last name, so there must be a sign that it is the first.
    """
    if not rows or mode(map(filled_width, rows)) != len(names) + 1:
        return False
    labels = [cells[0].strip() for cells in rows]
    if len(set(labels)) < len(labels):
        return False
    # R quotes row names, even if they are digits, but it does not quote numbers.
    if all(re.match(r'"\d+"', line) and line.count('"') < 2 * len(rows[0]) for line in lines):
        return True
    is_label = not count_numbers(labels) or labels == [str(i + 1) for i in range(len(rows))]
    starts_with_time = is_clock(names[0]) and _rises([c[1] for c in rows if len(c) > 1])
    return is_label and (known(names[1:]) < known(names) or (starts_with_time and len(rows) > 10))


def _lists(rows: list[list[str]], width: int) -> dict[int, int]:
    """The usual length of each column of lists. One odd cell among numbers makes none."""
    lists = {}
    for i in range(width):
        filled = (cells[i] for cells in rows if i < len(cells) and not is_missing(cells[i]))
        first = list(islice(filled, 5))
        lengths = [len(list_items(cell)) for cell in first if is_list(cell)]
        if 2 * len(lengths) > len(first):
            lists[i] = mode(lengths)
    return lists


def find_table(records: list[Record], lines: list[str], delimiter: str, known: Known) -> TextFormat:
    """`records` are those of the first `lines`."""
    records = [record for record in records if filled_width(record[1])]
    counts = [
        0 if PLAIN_COMMENT.match(lines[line - 1]) else count_numbers(cells)
        for line, cells in records
    ]
    if not any(counts):
        raise UsageError("it has no rows of numbers")
    usual = mode(count for count in reversed(counts) if count)
    is_row = [2 * count > usual for count in counts]
    place, names = _header(records, lines, is_row, delimiter, known) or (-1, [])
    below = [record for i, record in enumerate(records) if i > place and is_row[i]]
    rows = [cells for _, cells in below]
    if place < 0:
        names = [""] * max(map(filled_width, rows))
    if _has_row_names(names, rows, [lines[line - 1] for line, _ in below], known):
        names = ["", *names]
    lists = _lists(rows, len(names))
    if len(names) + sum(lists.values()) - len(lists) > MAX_COLUMNS:
        raise UsageError(f"it has more than the limit of {MAX_COLUMNS} columns")
    return TextFormat(delimiter, records[place][0] if place >= 0 else 0, names, lists, rows, usual)
