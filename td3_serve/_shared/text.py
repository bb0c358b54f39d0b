"""Text files that people save: logs, configs, specs and metrics."""

import csv
import io
import json
from typing import IO

# What stands for bytes that are not valid in the file's encoding.
UNDECODED = "\N{REPLACEMENT CHARACTER}"
# A comma may also be a decimal mark, and a space part of a name, so those come last.
_DELIMITERS = "\t;|, "


def as_text(raw: io.BufferedReader, errors: str = "replace") -> IO[str]:
    """From UTF-8, UTF-16 or UTF-32, with any line ends."""
    return io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)[:4]), errors)


def delimiter_of(line: str) -> str:
    """`line` is a typical one, without quotes."""
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_DELIMITERS)
    try:
        return sniffer.sniff(line, _DELIMITERS).delimiter
    except csv.Error:  # one column
        return ","
