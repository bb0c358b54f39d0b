"""The binary frame as Python sees it. cpp/src/serving reads and writes it."""

import enum
import struct
from typing import NamedTuple

from td3_serve._core import Contract

# The fault, and its element or -1.
FAULT = struct.Struct("<Ii")


class Kind(enum.IntEnum):
    HELLO = 1
    CONTRACT = 2
    STEP = 3
    ACTION = 4
    FAULT = 5
    ERROR = 6
    SHARE = 7
    PREPARE = 8


class Frame(NamedTuple):
    kind: int
    sequence: int
    checksum: int
    payload: bytes


def checksum_number(checksum: str) -> int:
    """A contract's checksum as the frame carries it."""
    return int(checksum.partition(":")[2], 16)


def checksum_of(contract: Contract) -> int:
    return checksum_number(contract.checksum)
