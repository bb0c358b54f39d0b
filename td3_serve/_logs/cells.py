"""Numbers in the cells of a text log, as spreadsheets and loggers spell them."""

import re
from collections import Counter
from collections.abc import Iterable

import numpy as np

from td3_serve._shared.errors import UsageError

_MISSING = re.compile(r"|-+|n/?a|null|none|#[a-z/0]+[!?]?|[+-]?(nan\(\w*\)|1\.#(qnan|ind)\d*)")
_NUMBER = re.compile(r"'?[+-]?[.,]?\d[\d.,' ]*(e[+-]?\d+)?|[+-]?(nan|inf)")
_WORDS = {"true": 1.0, "false": 0.0, "1.#inf": np.inf, "-1.#inf": -np.inf}
# How Python, NumPy, torch and ROS wrap a list or its numbers when they print it.
_WRAPPING = re.compile(r"(np\.\w{1,9}|array|tensor)\(('\w', )?|, (dtype|device)=[^,)]*|[][()]")
_TIDY = str.maketrans(
    {"\N{MINUS SIGN}": "-", "\N{NO-BREAK SPACE}": " ", "\N{NARROW NO-BREAK SPACE}": " "}
)


def read_number(cell: str, mark: str) -> float:
    """`mark` is the file's decimal mark. The other one may only part thousands."""
    text = cell.translate(_TIDY).strip().lstrip("'").lower()
    if text in _WORDS or _MISSING.fullmatch(text):
        return _WORDS.get(text, np.nan)
    other = "," if mark == "." else "."
    if re.fullmatch(rf"[+-]?[1-9]\d{{0,2}}([{other} ']\d{{3}})+([{mark}]\d*)?", text):
        text = re.sub(f"[{other} ']", "", text)
    if other in text or "_" in text:
        raise ValueError(text)
    return float(text.replace(",", "."))


def is_missing(cell: str) -> bool:
    return bool(_MISSING.fullmatch(cell.strip().lower()))


def _is_number(cell: str, mark: str) -> bool:
    try:
        read_number(cell, mark)
    except ValueError:
        return False
    return True


def list_items(cell: str) -> list[str]:
    text = _WRAPPING.sub(" ", cell)
    return text.split(";") if ";" in text else text.replace(",", " ").split()


def is_list(cell: str) -> bool:
    """Of numbers: "[0.1, 0.2]", "[0.1 0.2]" or "0.1;0.2"."""
    items = list_items(cell)
    if len(items) < (1 if "[" in cell else 2) or all(map(is_missing, items)):
        return False
    is_one = _is_number(cell, ".") or _is_number(cell, ",")
    return not is_one and all(_is_number(item, ".") for item in items)


def count_numbers(cells: Iterable[str]) -> int:
    """A list counts as one."""
    return sum(
        bool(_NUMBER.fullmatch(cell.translate(_TIDY).strip().lower())) or is_list(cell)
        for cell in cells
    )


def decimal_mark(cells: Iterable[str], delimiter: str) -> str:
    """From the numbers that can be read only one way. 1,234 alone is not one of them."""
    votes: Counter[str] = Counter()
    unclear: dict[str, str] = {}
    for cell in cells:
        text = cell.translate(_TIDY).strip()
        if match := re.fullmatch(
            r"[+-]?(?:\d{1,3}(?:[.,' ]\d{3})+|\d*)([.,])\d+(?:[eE][+-]?\d+)?", text
        ):
            if re.fullmatch(r"[+-]?[1-9]\d{0,2}[.,]\d{3}", text):
                unclear[match[1]] = text
            elif text.count(match[1]) == 1:
                votes[match[1]] += 1
    if votes:
        return votes.most_common(1)[0][0]
    if "," in unclear and (delimiter != ";" or "." in unclear):
        raise UsageError(
            f"the comma in {unclear[',']!r} may part decimals or thousands. Save it with a "
            "decimal point"
        )
    return "," if "," in unclear else "."
