"""Logs as delimited text, the way spreadsheets and loggers save it."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from io import BufferedReader
from itertools import chain, islice
from typing import IO

import numpy as np

from td3_serve._logs.header import find_table
from td3_serve._logs.left_out import LeftOut, Reason
from td3_serve._logs.log import MAX_COLUMNS, PIECE, TableLog
from td3_serve._logs.records import Known, Splitter
from td3_serve._logs.rows import RowReader
from td3_serve._shared.errors import UsageError
from td3_serve._shared.observation import Doubles
from td3_serve._shared.text import UNDECODED, as_text

_MAX_LINE = 1 << 22
_SAMPLE_LINES, _SAMPLE_CHARACTERS = 1000, 1 << 18


def _lines(file: IO[str], left_out: LeftOut) -> Iterator[str]:
    for number, line in enumerate(iter(partial(file.readline, _MAX_LINE + 1), ""), 1):
        if len(line) > _MAX_LINE:
            raise UsageError(f"line {number} is longer than the limit of {_MAX_LINE} characters")
        text = line.strip("\n\0\x1a\N{ZERO WIDTH NO-BREAK SPACE}")
        # After a power cut, a file may have zeros where its last lines were, and then go on.
        if line[0] == "\0" and line[-1] != "\0":
            if text:
                left_out.add(number, Reason.zero_bytes)
            text = text or UNDECODED
        yield text


def _sample(lines: Iterator[str]) -> list[str]:
    sample, size, count = [], 0, 0
    for line in lines:
        sample.append(line)
        count += not line.startswith("#")  # a dump of parameters may come first
        if max(*map(line.count, "\t;|,"), len(line.split(None, MAX_COLUMNS))) > MAX_COLUMNS:
            raise UsageError(f"it has more than the limit of {MAX_COLUMNS} columns")
        size += min(len(line), _SAMPLE_CHARACTERS // 5)  # a few lines, however wide
        if size > _SAMPLE_CHARACTERS or count == _SAMPLE_LINES:
            break
    if any(re.search(r"[\0-\b]", line) for line in sample[:20]):
        raise UsageError("it is neither text nor a NumPy file. Save it as CSV in UTF-8")
    return sample


def open_text(raw: BufferedReader, known: Known) -> TableLog:
    left_out = LeftOut()
    lines = _lines(as_text(raw), left_out)
    sample = _sample(lines)
    splitter = Splitter(sample, known)
    table = find_table(list(splitter.records(sample)), sample, splitter.delimiter, known)

    def read(wanted: Sequence[int], optional: Sequence[int]) -> Iterator[Doubles]:
        reader = RowReader(table, wanted, optional, left_out)
        rows = reader.rows(splitter.records(chain(sample, lines)))
        width = len(wanted) + len(optional)
        count = max(PIECE // width, 1)
        while (piece := np.fromiter(chain.from_iterable(islice(rows, count)), float)).size:
            yield piece.reshape(-1, width)

    return TableLog(table.columns, read, left_out=left_out)
