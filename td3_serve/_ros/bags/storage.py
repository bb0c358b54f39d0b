"""What the formats of a bag's files have in common."""

from collections.abc import Collection, Iterator
from typing import NamedTuple, Protocol

from td3_serve._shared.errors import UsageError

LARGEST_CHUNK = 1 << 30

# When it was logged, in nanoseconds; its topic; and its bytes.
Message = tuple[int, str, bytes]


class Topic(NamedTuple):
    type: str
    # Of its messages: cdr, ros1 or json, if they can be read.
    encoding: str
    # A .msg or an .idl text. Empty if the file has none.
    definition: str = ""
    is_idl: bool = False


class Storage(Protocol):
    """One file. Its messages end at a cut or at damage, and `is_cut` is true from then on."""

    is_cut: bool

    def topics(self) -> dict[str, Topic]:
        """Those that have a message."""

    def messages(self, topics: Collection[str]) -> Iterator[Message]:
        """By time if the file has an index, and otherwise as they were written."""


def expect_chunk_size(size: int) -> None:
    if size > LARGEST_CHUNK:
        raise UsageError(f"it has a chunk of {size:,} bytes, and the limit is {LARGEST_CHUNK:,}")
