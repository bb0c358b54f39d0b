"""The binary frame that client and server exchange. docs/serving.md specifies it."""

import enum
import struct
from typing import NamedTuple

MAGIC = b"TD3F"
VERSION = 1
MAX_PAYLOAD = 64 << 20

# Magic, version, kind, payload length, sequence number, policy checksum.
HEADER = struct.Struct("<4sHHIIQ")
# Fault, element.
FAULT = struct.Struct("<Ii")


class Kind(enum.IntEnum):
    HELLO = 1
    CONTRACT = 2
    STEP = 3
    ACTION = 4
    FAULT = 5
    ERROR = 6


class FrameError(Exception):
    """The peer does not follow the protocol, so the connection cannot be used further."""


class Frame(NamedTuple):
    kind: int
    sequence: int
    checksum: int
    payload: bytes


def encode(kind: int, sequence: int, checksum: int, payload: bytes = b"") -> bytes:
    return HEADER.pack(MAGIC, VERSION, kind, len(payload), sequence, checksum) + payload


def checksum_number(checksum: str) -> int:
    """A contract's checksum as the frame carries it."""
    return int(checksum.partition(":")[2], 16)


class Decoder:
    """Cuts a byte stream into frames. What has not made a whole frame yet waits in it."""

    def __init__(self, max_payload: int = MAX_PAYLOAD) -> None:
        self._max_payload = max_payload
        self._pending = bytearray()

    def feed(self, data: bytes) -> None:
        self._pending += data

    def next(self) -> Frame | None:
        pending = self._pending
        if len(pending) < HEADER.size:
            if not MAGIC.startswith(pending[: len(MAGIC)]):
                raise FrameError("the peer does not speak td3's frame")
            return None
        magic, version, kind, length, sequence, checksum = HEADER.unpack_from(pending)
        if magic != MAGIC:
            raise FrameError("the peer does not speak td3's frame")
        if version != VERSION:
            raise FrameError(f"the frame has version {version}, and this side speaks {VERSION}")
        if length > self._max_payload:
            raise FrameError(
                f"a payload of {length} bytes is past the limit of {self._max_payload}"
            )
        end = HEADER.size + length
        if len(pending) < end:
            return None
        payload = bytes(pending[HEADER.size : end])
        del pending[:end]
        return Frame(kind, sequence, checksum, payload)
