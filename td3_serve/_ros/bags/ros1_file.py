"""A ROS 1 bag, version 2.0, record after record.

`rosbags` holds the index of every message in memory, and refuses a bag that lacks it.
"""

import bz2
import os
import struct
from collections.abc import Collection, Iterator
from io import BytesIO
from pathlib import Path
from typing import IO

import lz4.frame

from td3_serve._ros.bags.storage import LARGEST_CHUNK, Message, Topic, expect_chunk_size
from td3_serve._shared.errors import UsageError

MAGIC = b"#ROSBAG V2.0\n"
_MESSAGE, _CHUNK, _CONNECTION = b"\x02", b"\x05", b"\x07"
_DECOMPRESSORS = {b"bz2": bz2.BZ2Decompressor, b"lz4": lz4.frame.LZ4FrameDecompressor}
# bz2 raises OSError, and lz4 RuntimeError.
_DAMAGE = EOFError, KeyError, struct.error, OSError, RuntimeError

_Fields = dict[bytes, bytes]


def _length(file: IO[bytes]) -> int:
    if (length := struct.unpack("<I", file.read(4))[0]) > LARGEST_CHUNK:
        raise EOFError
    return int(length)


def _block(file: IO[bytes]) -> bytes:
    if len(data := file.read(length := _length(file))) < length:
        raise EOFError
    return data


def _fields(data: bytes) -> _Fields:
    fields, at = {}, 0
    while at < len(data):
        end = at + 4 + int.from_bytes(data[at : at + 4], "little")
        name, _, fields[name] = data[at + 4 : end].partition(b"=")
        at = end
    return fields


def _records(file: IO[bytes], end: int) -> Iterator[tuple[_Fields, bytes]]:
    """With those inside its chunks."""
    while file.tell() < end:
        header = _fields(_block(file))
        if header[b"op"] != _CHUNK:
            yield header, _block(file)
            continue
        length = _length(file)
        if header[b"compression"] != b"none":  # plain records just follow
            expect_chunk_size(size := int.from_bytes(header[b"size"], "little"))
            # A recorder fills in both sizes only when the chunk is complete.
            packed, most = file.read(length or LARGEST_CHUNK), size or LARGEST_CHUNK
            data = _DECOMPRESSORS[header[b"compression"]]().decompress(packed, most)
            yield from _records(BytesIO(data), len(data))
            if len(data) != size:
                raise EOFError


class Ros1File:
    def __init__(self, path: Path) -> None:
        self._path, self.is_cut, self._index = path, False, 0
        header, _ = next(self._records(len(MAGIC)), ({}, b""))
        if header.get(b"encryptor"):
            raise UsageError("it is encrypted. Run `rosbag decrypt` first")
        self._index = int.from_bytes(header.get(b"index_pos", b""), "little")
        self.is_cut |= not 0 < self._index <= path.stat().st_size

    def _records(self, start: int) -> Iterator[tuple[_Fields, bytes]]:
        with self._path.open("rb") as file:
            file.seek(start)
            try:
                yield from _records(file, os.fstat(file.fileno()).st_size)
            except _DAMAGE:
                self.is_cut = True

    def _connections(self, start: int) -> Iterator[tuple[str, Topic]]:
        for header, data in self._records(start):
            if header[b"op"] == _CONNECTION:
                texts = {n: v.decode(errors="replace") for n, v in (_fields(data) | header).items()}
                kind, definition = (texts.get(n, "") for n in (b"type", b"message_definition"))
                yield texts.get(b"topic", ""), Topic(kind, "ros1", definition)

    def topics(self) -> dict[str, Topic]:
        indexed = {} if self.is_cut else dict(self._connections(self._index))
        return dict(self._connections(len(MAGIC))) if self.is_cut else indexed

    def messages(self, topics: Collection[str]) -> Iterator[Message]:
        names: dict[bytes | None, str] = {}
        for header, data in self._records(len(MAGIC)):
            if header[b"op"] == _CONNECTION:
                names[header.get(b"conn")] = header.get(b"topic", b"").decode(errors="replace")
            elif header[b"op"] == _MESSAGE and (name := names.get(header.get(b"conn"))) in topics:
                high, low = divmod(int.from_bytes(header.get(b"time", b""), "little"), 1 << 32)
                yield low * 10**9 + high, name or "", data
