"""Reading a TOML file that a person wrote."""

import re
import tomllib
import unicodedata
from pathlib import Path
from typing import Any

from td3_serve._shared.errors import UsageError
from td3_serve._shared.text import UNDECODED, as_text

_MAX_CHARACTERS = 1 << 20


def read_toml(path: Path) -> dict[str, Any]:
    """Also as editors save it: with a byte order mark, in UTF-16, or with other line ends."""
    with path.open("rb") as raw, as_text(raw) as file:
        text = file.read(_MAX_CHARACTERS + 1)
    if len(text) > _MAX_CHARACTERS:
        raise UsageError(f"{path} is larger than the limit of {_MAX_CHARACTERS} characters")
    try:
        table = tomllib.loads(text.rstrip("\0\x1a"))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}{_culprit(text, error)}") from None
    if UNDECODED in repr(table):  # in a comment, such as a degree sign, it does no harm
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8")
    return table


def _culprit(text: str, error: Exception) -> str:
    """The line that an error is about, and any character in it that only looks like TOML's."""
    if not (place := re.search(r"at line (\d+)", str(error))):
        return ""
    line = text.split("\n")[int(place[1]) - 1].strip(" \t")
    odd = next((c for c in line.partition("#")[0] if not (c.isascii() or c.isalnum())), "")
    if odd == UNDECODED:
        return ". It is not UTF-8 text: save it as UTF-8"
    hint = f". It has a {unicodedata.name(odd, 'control character').lower()}" if odd else ""
    return f": {line[:80]}{hint}"
