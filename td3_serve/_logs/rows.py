"""Makes each record of a text log a row of numbers, or leaves it out with a reason."""

import math
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from operator import itemgetter
from statistics import mode
from typing import NamedTuple

from td3_serve._logs.cells import count_numbers, decimal_mark, is_missing, list_items, read_number
from td3_serve._logs.columns import is_clock
from td3_serve._logs.header import TextFormat, as_names, filled_width
from td3_serve._logs.left_out import LeftOut, Reason
from td3_serve._logs.records import PLAIN_COMMENT, Record
from td3_serve._shared.errors import UsageError

_COMMENT = re.compile(r"\s*(#|%|//)")
_TOTAL = re.compile(
    r"(?i)\s*((grand |sub)?totals?|sum|mean|average|median|min(imum)?|max(imum)?"
    r"|std(ev)?|count)[ :]*$"
)
# A first cell with which a line of numbers may still be no row.
_SUSPECT = re.compile(rf"{_TOTAL.pattern}|{_COMMENT.pattern}")
_MESSAGE = re.compile(r"(\[ ?|\b)(DEBUG|INFO|WARN(ING)?|ERROR|FATAL)[]: ]|(?i:\[(info|warn|error))")
_HALF_A_NUMBER = re.compile(r"[-+]?[\d.]+[eE][-+]?")
_MOST_UNDECIDED = 1000


class _Undecided(NamedTuple):
    """A line whose meaning depends on whether a row follows."""

    line: int
    at_the_end: Reason
    # A reason to leave it out, a row, or the message with which the log is refused.
    before_a_row: Reason | list[float] | str


class RowReader:
    """A row has the `wanted` columns, and then the `optional` ones, where text is NaN."""

    def __init__(
        self, table: TextFormat, wanted: Sequence[int], optional: Sequence[int], left_out: LeftOut
    ) -> None:
        self._table, self._left_out = table, left_out
        places = table.places
        self._places = [places[i] for i in wanted]
        self._optional = [places[i][0] for i in optional]
        self._cells = sorted({i for i, _ in self._places})
        self._lists = {i: table.lists[i] for i in self._cells if i in table.lists}
        # With one index, itemgetter would give no tuple.
        plain = itemgetter(*(i for i, _ in self._places))
        self._pick: Callable[[list[str]], Sequence[str]] = (
            self._pick_from_lists if self._lists or len(wanted) == 1 else plain
        )
        self._least_width = max(self._cells[-1] + 1, self._usual_width())
        firsts = [cells[0] for cells in table.rows if not _SUSPECT.match(cells[0])]
        self._is_labelled = self._cells[0] > 0 and not any(map(_starts_with_digit, firsts))
        self._may_be_labelled = self._is_labelled or (
            self._cells[0] > 0 and not is_clock(table.names[0])
        )
        self._labels: set[str] = set()
        self._undecided: list[_Undecided] = []
        self._has_begun = False
        self._mark = ""
        self._choose_mark(
            cells[i]
            for cells in table.rows
            for i in self._cells
            if i < len(cells) and i not in self._lists
        )

    def _usual_width(self) -> int:
        """Up to the last number. A row may lack a note, but one that lacks a number has shifted."""
        widths = [
            next((i for i in range(len(cells), 0, -1) if count_numbers([cells[i - 1]])), 0)
            for cells in self._table.rows
        ]
        return min(mode(widths or [0]), len(self._table.names))

    def _choose_mark(self, cells: Iterable[str]) -> None:
        if marked := [cell for cell in cells if "," in cell or "." in cell]:
            has_comma = any("," in cell for cell in marked)
            self._mark = decimal_mark(marked, self._table.delimiter) if has_comma else "."

    def _pick_from_lists(self, cells: list[str]) -> list[str]:
        items = {}
        for i, length in self._lists.items():
            items[i] = [""] * length if is_missing(cells[i]) else list_items(cells[i])
            if len(items[i]) != length:
                raise ValueError(
                    f", column {self._name(i)}: its list has {len(items[i])} values "
                    f"instead of {length}"
                )
        return [items[i][k] if i in items else cells[i] for i, k in self._places]

    def _name(self, cell: int) -> str:
        name = self._table.names[cell]
        return repr(name[:60]) if name else str(cell + 1)

    def _numbers(self, cells: list[str]) -> list[float]:
        """Raises ValueError, with what follows the line's number in a message."""
        width = len(self._table.names)
        if len(cells) < self._least_width or filled_width(cells) > width:
            raise ValueError(f" has {len(cells)} values instead of {width}")
        numbers = []
        for (i, _), text in zip(self._places, self._pick(cells), strict=True):
            mark = "." if i in self._lists else self._mark
            if not mark and count_numbers([text]):
                self._choose_mark([text])
                mark = self._mark
            try:
                numbers.append(read_number(text, mark or "."))
            except ValueError:
                raise ValueError(
                    f", column {self._name(i)}: {text.strip()[:40]!r} is no number with the "
                    f"decimal mark {mark or '.'!r}"
                ) from None
        return numbers + self._optional_numbers(cells)

    def _optional_numbers(self, cells: list[str]) -> list[float]:
        numbers = []
        for i in self._optional:
            try:
                numbers.append(float(cells[i].replace(",", ".") if self._mark == "," else cells[i]))
            except (ValueError, IndexError):
                numbers.append(math.nan)
        return numbers

    def _is_mostly_numbers(self, cells: list[str]) -> bool:
        return 2 * count_numbers(cells) > max(self._table.numbers, len(self._cells))

    def _is_header(self, line: int, cells: list[str]) -> bool:
        """Refuses one that has the columns elsewhere, as when two logs are joined."""
        names = [name.casefold() for name in as_names(cells, self._table.delimiter)]
        ours = [name.casefold() for name in self._table.names]
        wanted = {ours[i] for i in self._cells} - {""}
        if not wanted or len(wanted.intersection(names)) < min(len(wanted), 2):
            return False
        for shift in (0, int(not ours[0])):  # R's header has no name for the row names
            if all(names[i - shift : i - shift + 1] == [ours[i]] for i in self._cells):
                return True
        if 2 * len(wanted.intersection(names)) <= len(names) and _COMMENT.match(cells[0]):
            return False
        raise UsageError(
            f"line {line} is a header with other columns than that on line "
            f"{self._table.header_line}. Split the log there"
        )

    def _is_about_a_step(self, cells: list[str]) -> bool:
        """Of a record that reads as numbers. If all of them are missing, it may be a heading."""
        if not self._has_begun and not "".join(cells).strip("-: "):
            return False  # a rule under the header, or a row of no units
        if not all(is_missing(cells[i]) for i in self._cells):
            return True
        others = [cell for cell in cells if not is_missing(cell)]
        if others and _MESSAGE.search(others[0]):
            return False
        return not others or self._is_labelled or any(map(_starts_with_digit, others))

    def _total(
        self, line: int, label: str, row: list[float] | None
    ) -> _Undecided | Reason | list[float]:
        """Under a column of labels, "max" may be a mode. Totals come last, and each only once."""
        is_repeated = label in self._labels
        self._labels.add(label)
        is_subtotal = label.startswith(("sub", "grand"))
        if row and self._may_be_labelled:
            if is_subtotal:
                return Reason.labelled_total
            return row if is_repeated else _Undecided(line, Reason.labelled_total, row)
        if is_subtotal:
            return Reason.total
        return (
            Reason.labelled_total
            if is_repeated
            else _Undecided(line, Reason.total, Reason.labelled_total)
        )

    def _not_a_row(self, line: int, cells: list[str], problem: str) -> _Undecided | Reason:
        numbers, text = count_numbers(cells), " ".join(cells)
        if _MESSAGE.search(text[:200]) and not self._is_mostly_numbers(cells):
            has_values = numbers > 1 and self._table.delimiter != " "
            return Reason.not_numbers if has_values else Reason.message
        is_cut = len(cells) < self._least_width or _HALF_A_NUMBER.fullmatch(cells[-1].strip())
        if self._is_mostly_numbers(cells):
            if not is_cut:
                raise UsageError(f"line {line}{problem}")
            return _Undecided(line, Reason.cut_off, f"line {line}{problem}")
        if _starts_with_digit(cells[0]) or (numbers and self._is_labelled):
            return _Undecided(
                line, Reason.cut_off if is_cut else Reason.not_numbers, Reason.not_numbers
            )
        is_full = sum(bool(cell.strip()) for cell in cells) >= max(len(self._cells), 2)
        is_full &= self._table.delimiter != " " or len(cells) == len(self._table.names)
        if not self._has_begun:  # such as the units
            return Reason.not_numbers if is_full and numbers else Reason.text
        return _Undecided(line, Reason.not_numbers if is_full else Reason.text, Reason.not_numbers)

    def _examine(self, line: int, cells: list[str]) -> _Undecided | Reason | list[float]:
        if not filled_width(cells):
            has_only_values = len(cells) >= len(self._table.names) == len(self._cells)
            if has_only_values and (self._has_begun or self._table.header_line):
                return _Undecided(line, Reason.empty, Reason.empty_cells)
            return Reason.empty
        row, problem = None, ""
        try:
            row = self._numbers(cells)
        except UsageError:
            raise
        except ValueError as error:
            problem = str(error)
        first = cells[0].strip()
        if row is None and self._is_header(line, cells):
            return Reason.header
        if _COMMENT.match(first) and not is_missing(first):
            if row and not PLAIN_COMMENT.match(first) and count_numbers(cells):
                return row
            bare = as_names(cells, self._table.delimiter)
            is_row = self._is_mostly_numbers(bare) and filled_width(bare) <= len(self._table.names)
            return Reason.commented_row if is_row else Reason.comment
        if _TOTAL.match(first):
            return self._total(line, first.strip(" :").lower(), row)
        if row and self._is_about_a_step(cells):
            return row
        return self._not_a_row(line, cells, problem)

    def _above_the_header(self, cells: list[str]) -> Reason:
        if not filled_width(cells):
            return Reason.empty
        if _COMMENT.match(cells[0]):
            return Reason.comment
        with suppress(ValueError):
            if not any(map(math.isnan, self._numbers(cells)[: len(self._places)])):
                return Reason.early_row
        return Reason.title

    def _decide(self, is_end: bool) -> Iterator[list[float]]:
        for each in self._undecided:
            # Of the lines that are too short, only the last was cut off.
            is_last = is_end and not (
                isinstance(each.before_a_row, str)
                and any(
                    o.line > each.line and o.at_the_end is Reason.cut_off for o in self._undecided
                )
            )
            outcome = each.at_the_end if is_last else each.before_a_row
            if isinstance(outcome, str):
                raise UsageError(outcome)
            if isinstance(outcome, list):
                yield outcome
                continue
            self._left_out.add(each.line, outcome)
            if outcome is Reason.cut_off:
                warnings.warn(f"left out line {each.line}: it is cut off", stacklevel=2)
        self._undecided.clear()

    def _slowly(self, line: int, cells: list[str]) -> Iterator[list[float]]:
        outcome = self._examine(line, cells)
        if isinstance(outcome, list):
            yield from self._decide(is_end=False)
            self._has_begun = True
            yield outcome
        elif isinstance(outcome, Reason):
            self._left_out.add(line, outcome)
            if outcome is Reason.header:  # the logger has started again
                yield from self._decide(is_end=True)
                self._has_begun = False
        else:
            if len(self._undecided) >= _MOST_UNDECIDED:
                yield from self._decide(is_end=False)
            self._undecided.append(outcome)

    def rows(self, records: Iterator[Record]) -> Iterator[list[float]]:
        for line, cells in records if self._table.header_line else ():
            if line < self._table.header_line:
                self._left_out.add(line, self._above_the_header(cells))
                continue
            if len(cells) < 6 and all(cell.strip().isdecimal() for cell in cells):
                self._left_out.add(line, Reason.numbered_header)
            break
        least, most, pick = self._least_width, len(self._table.names), self._pick
        is_suspect, optional = _SUSPECT.match, self._optional
        for line, cells in records:
            # Nearly all lines are plain numbers, which need none of the rules.
            fits = least <= len(cells) <= most or (len(cells) == most + 1 and not cells[-1])
            if fits and (cells[0][:1] in "-0123456789" or not is_suspect(cells[0])):
                try:
                    texts = pick(cells)
                    joined = "".join(texts)
                    if "_" in joined or (self._mark != "." and "." in joined):
                        raise ValueError("float() would misread it")
                    if self._mark == ",":
                        texts = [text.replace(",", ".") for text in texts]
                    row = [*map(float, texts)]
                except ValueError:
                    pass
                else:
                    if self._undecided:
                        yield from self._decide(is_end=False)
                    self._has_begun = True
                    yield row + self._optional_numbers(cells) if optional else row
                    continue
            yield from self._slowly(line, cells)
        yield from self._decide(is_end=True)


def _starts_with_digit(cell: str) -> bool:
    """As a number, a date or a time does."""
    return bool(re.match(r"\s*[-+.]?\d", cell))
