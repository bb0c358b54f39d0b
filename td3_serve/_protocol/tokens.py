"""The secret that a server asks of its clients. No message repeats it."""

import hashlib
import hmac
import os
import re
from pathlib import Path

from td3_serve._shared.errors import UsageError

VARIABLE = "TD3_TOKEN"
_LONGEST = 1024


def _checked(token: str, source: str) -> str:
    token = token.strip()
    if not re.fullmatch(f"[!-~]{{1,{_LONGEST}}}", token):
        raise UsageError(f"{source} must be one word of 1 to {_LONGEST} ASCII characters")
    return token


def choose_token(given: str | None) -> str | None:
    """The one given, or else the environment's."""
    if given is not None:
        return _checked(given, "the token")
    return _checked(found, VARIABLE) if (found := os.environ.get(VARIABLE)) else None


def read_token(path: Path) -> str:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return _checked(file.read(4 * _LONGEST), f"the token in {path}, saved as UTF-8,")


def admits(token: str | None, offered: object) -> bool:
    """In a time that tells nothing of the token, not even its length."""
    if token is None:
        return True
    texts = token, offered if isinstance(offered, str) else ""
    ours, theirs = (hashlib.sha256(text.encode(errors="backslashreplace")) for text in texts)
    return hmac.compare_digest(ours.digest(), theirs.digest())


def admits_bearer(token: str | None, authorization: bytes) -> bool:
    """For the value of HTTP's header."""
    if token is None:
        return True
    scheme, _, offered = authorization.decode("latin-1").partition(" ")
    return admits(token, offered.strip() if scheme.lower() == "bearer" else "")
