"""The lines of a text log as records: lists of cells, each with the number of its line."""

import csv
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count
from statistics import mode

from td3_serve._logs.cells import count_numbers, is_list, is_missing
from td3_serve._logs.log import MAX_NAME
from td3_serve._shared.errors import UsageError
from td3_serve._shared.text import delimiter_of

Record = tuple[int, list[str]]
# Counts the names in a row that the policy has, to tell the header from a title.
Known = Callable[[Sequence[str]], int]

# Without the space or the number, it may be a label, such as "#2".
PLAIN_COMMENT = re.compile(r"\s*(#|%|//)[#%/]*(\s|[-+]?\d*[.:-]\d|$)")
_MOST_LINES_IN_A_CELL = 1000
_MOST_TITLES = 100
_UNQUOTED_LIST = re.compile(r'"[^"]*"|(\[{1,3} *[-+.\dnN][^]["]*\]{1,3})')


def _masked(line: str) -> str:
    """Without padding, and without the delimiters that are within a cell."""
    line = re.sub(r'"[^"]*"|\[[^][]*\]', "0", line[:10_000].strip())
    return re.sub(r"(?<=[;|,])[ \t]+|(?<=\d)[:eE]|\N{MINUS SIGN}", "", line)


def _numbers_in(line: str) -> str:
    """Its longest run of numbers, with what parts them."""
    return max(re.findall(r"\d[-+.\d\t;|, ]*", _masked(line)), key=len, default="")


def _delimiter(sample: list[str], known: Known) -> str:
    """The sniffer gets the header, or else a typical row: titles and notes would mislead it."""

    def count_names(line: str) -> int:
        cells = line.strip("#% ").split(delimiter_of(_masked(line)))
        names = [cell.strip('" ')[:MAX_NAME] for cell in cells]
        return known(names) or known([f"{name}.0" for name in names])  # as a list's first

    rows = [line for line in sample if re.search(r"\d", line) and not PLAIN_COMMENT.match(line)]
    titles = [
        line for line in sample if line.strip() and not re.search(r"(?<![\w.])\d+[.,]\d", line)
    ]
    scores = {line: count_names(line) for line in titles[:_MOST_TITLES]}
    if any(scores.values()):
        header = max(scores, key=scores.__getitem__)
        delimiter = delimiter_of(_masked(header.strip("#% ")))
        if any(delimiter in _masked(row) for row in rows[-3:] if row != header):
            return delimiter
    runs = sorted(map(_numbers_in, rows), key=lambda run: len(re.findall(r"[-.\d]+", run)))
    return delimiter_of(runs[len(runs) * 3 // 4] if runs else "")


def _is_wrapped_list(cell: str) -> bool:
    """As NumPy prints a long array. The indent tells its lines from rows."""
    return "[" in cell and not re.search(r"\n\S", cell) and is_list(cell)


class Splitter:
    """A line is one record. Only a quoted cell that cannot hide a row goes on over several."""

    def __init__(self, sample: list[str], known: Known) -> None:
        self.delimiter = _delimiter(sample, known)
        self._separator = self.delimiter.strip(" ") or None
        rows = (self._parse([line]) or [] for line in sample if not PLAIN_COMMENT.match(line))
        shapes = [(numbers, len(cells)) for cells in rows if (numbers := count_numbers(cells))]
        if not shapes:
            raise UsageError("it has no rows of numbers")
        self._numbers = mode(numbers for numbers, _ in reversed(shapes))
        # Of the lines without quotes, if there are any, since ditto marks may be on most.
        plain = (line.split(self._separator) for line in sample if not re.search('["[]', line))
        widths = [len(cells) for cells in plain if 2 * count_numbers(cells) > self._numbers]
        self._width = mode(widths or [width for _, width in shapes])

    def _parse(self, lines: Iterable[str]) -> list[str] | None:
        """The first record. If a quote is left open, its last cell ends in a line break."""
        quoted = (
            _UNQUOTED_LIST.sub(lambda m: f'"{m[1]}"' if m[1] else m[0], line)
            if "[" in line and line.count('"') % 2 == 0
            else line
            for line in lines
        )
        ended = (f"{line if self._separator else line.strip()}\n" for line in quoted)
        try:
            return next(csv.reader(ended, delimiter=self.delimiter, skipinitialspace=True))
        except csv.Error:
            return None

    def _literally(self, line: str) -> list[str]:
        return [cell.strip('" ') for cell in line.split(self._separator)]

    def _is_a_row(self, line: str) -> bool:
        numbers = count_numbers(cells := self._literally(line))
        has_values = numbers > 0 or any(map(is_missing, cells))
        return 2 * numbers > self._numbers or (has_values and len(cells) >= self._width)

    def _has_two_ditto_marks(self, line: str, cells: list[str]) -> bool:
        """They read as one quoted cell that begins and ends with a delimiter."""
        return (
            len(cells) < self._width
            and any(cell[:1] == cell[-1:] == self.delimiter for cell in cells)
            and len(self._literally(line)) >= self._width
        )

    def _joined(
        self, ahead: deque[tuple[int, str]], rest: Iterator[tuple[int, str]], may_be_list: bool
    ) -> list[str] | None:
        """The record whose quoted cell goes on past the first line `ahead`, if that is one."""
        taken = rows = 0

        def lines() -> Iterator[str]:
            nonlocal taken, rows
            for taken in count():
                if taken == len(ahead) and (following := next(rest, None)):
                    ahead.append(following)
                if taken == len(ahead) or taken > _MOST_LINES_IN_A_CELL:
                    raise csv.Error("the quote is never closed")
                rows += self._is_a_row(ahead[taken][1])
                if rows > 1 and not may_be_list:
                    raise csv.Error("the quote would hide a row")
                yield ahead[taken][1]

        cells = self._parse(lines())
        if not cells or (
            rows > 1 and not all(_is_wrapped_list(cell) for cell in cells if "\n" in cell)
        ):
            return None
        for _ in range(taken):
            del ahead[1]
        return cells

    def _first(self, ahead: deque[tuple[int, str]], rest: Iterator[tuple[int, str]]) -> Record:
        number, line = ahead[0]
        cells = self._parse([line])
        if cells and cells[-1].endswith("\n"):
            is_comment = PLAIN_COMMENT.match(line)
            cells = None if is_comment else self._joined(ahead, rest, _is_wrapped_list(cells[-1]))
        elif cells and self._has_two_ditto_marks(line, cells):
            cells = None
        ahead.popleft()
        return number, cells or self._literally(line)

    def records(self, lines: Iterable[str]) -> Iterator[Record]:
        numbered, separator = enumerate(lines, 1), self._separator
        ahead: deque[tuple[int, str]] = deque()
        for number, line in numbered:
            if '"' not in line and "[" not in line:
                yield number, line.split(separator)
                continue
            ahead.append((number, line))
            while ahead:
                yield self._first(ahead, numbered)
