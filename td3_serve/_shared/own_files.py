"""Tells td3's own earlier output from a user's file."""

import csv
import hashlib
import mmap
import os
import re
import struct
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

from td3_serve._shared.errors import text_cell

Kind = Literal["policy", "header", "spec", "actions", "plot", "video", "mcap"]

# What a plot, a video or an MCAP file has in its metadata.
MARK = "Written by td3"

# How a file begins, and what it holds anywhere. The beginning is that of the library that td3
# writes with, so that a paper or a drawing which embeds a plot, mark and all, is not taken for one.
_SIGNATURES: dict[Kind, dict[bytes, bytes]] = {
    "policy": {
        rb"\x08": b"\x0a\x0ctd3.checksum\x12",
        rb"PK\x03\x04": b"/extra/td3.checksum",
    },
    "header": {rb"/\* A policy, exported by td3": b"Checksum of its ONNX file"},
    "plot": {
        rb"\x89PNG": b"tEXtSoftware\0" + MARK.encode(),
        rb"%PDF-1\.\d\n%\xac\xdc \xab\xba\n": f"/Creator ({MARK})".encode(),
        rb"<\?xml [^>]*>\s*<!DOCTYPE svg": f"<dc:title>{MARK}<".encode(),
    },
    "mcap": {rb"\x89MCAP0\r\n\x01.{12}ros2.{4}" + MARK.encode(): b""},
    "video": {rb"....ftyp|\x1a\x45\xdf\xa3|GIF8": MARK.encode()},
}
_ATTRIBUTE = "user.td3.output"
_SAMPLE_BYTES = 1 << 16


def signed_spec(text: bytes) -> bytes:
    """With a first line that no longer fits once the rest is edited."""
    digest = hashlib.sha256(text).hexdigest()[:12]
    return f"# Written by td3 import ({digest}). Once edited, it is not replaced.\n".encode() + text


def _stamp(path: Path, kind: Kind) -> bytes:
    facts = path.stat()
    return f"{kind} {facts.st_size} {facts.st_mtime_ns}".encode()


def stamp(path: Path, kind: Kind) -> None:
    """Notes in an extended attribute what a format such as CSV has no place for."""
    with suppress(OSError):  # not every file system has them
        os.setxattr(path, _ATTRIBUTE, _stamp(path, kind))


def _is_as_replay_writes(cell: bytes) -> bool:
    try:
        return b"%.9g" % struct.unpack("f", struct.pack("f", float(cell)))[0] == cell
    except (ValueError, OverflowError):
        return False


def _holds_actions(content: mmap.mmap, columns: Sequence[str]) -> bool:
    """Whether it has the header of these actions, or of unnamed ones, and td3's own digits."""
    end = content.find(b"\n", 0, 1 << 22)
    try:
        names = next(csv.reader([content[: max(end, 0)].decode()]))
    except (UnicodeError, csv.Error):
        return False
    unnamed = [f"action.{i}" for i in range(len(names))]
    if not names or names not in (list(map(text_cell, columns)), unnamed):
        return False
    first = content[end + 1 : end + _SAMPLE_BYTES].split(b"\n")[:-1]
    *last, rest = content[max(end, len(content) - _SAMPLE_BYTES) :].split(b"\n")[1:] or [b"?"]
    rows = [row.split(b",") for row in first + last]
    return not rest and all(
        len(row) == len(names) and all(map(_is_as_replay_writes, row)) for row in rows
    )


def is_own(path: Path, kind: Kind, columns: Sequence[str] = ()) -> bool:
    """`path` is a regular file, and not empty. `columns` are the names of the actions."""
    with suppress(OSError):
        if os.getxattr(path, _ATTRIBUTE) == _stamp(path, kind):
            return True
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
            if kind == "actions":
                return _holds_actions(content, columns)
            if kind == "spec":
                text = content[: 1 << 24]
                return text == signed_spec(text.partition(b"\n")[2])
            return any(
                re.match(start, content[:256], re.DOTALL) and content.find(mark) >= 0
                for start, mark in _SIGNATURES[kind].items()
            )
    except (OSError, ValueError):
        return False
