"""A bag as one stream of messages, whatever files it is in."""

import re
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import zstandard
from rosbags.serde import SerdeError

from td3_serve._ros.bags import MARKS, ZSTD, files_in
from td3_serve._ros.bags.decoding import decoder, type_name
from td3_serve._ros.bags.mcap_file import McapFile
from td3_serve._ros.bags.ros1_file import Ros1File
from td3_serve._ros.bags.sqlite_file import SqliteFile
from td3_serve._ros.bags.storage import Message, Storage
from td3_serve._shared.errors import UsageError, listing

_STORAGES: list[Callable[[Path], Storage]] = [McapFile, SqliteFile, Ros1File]


def _storage(path: Path, stack: ExitStack) -> Storage:
    with path.open("rb") as file:
        start = file.read(16)
        if start.startswith(ZSTD):  # SQLite and an index need to seek
            unpacked = Path(stack.enter_context(tempfile.TemporaryDirectory()), "bag")
            file.seek(0)
            with unpacked.open("wb") as copy:
                try:
                    shutil.copyfileobj(zstandard.ZstdDecompressor().stream_reader(file), copy)
                except zstandard.ZstdError as error:
                    raise UsageError(f"{path.name} is damaged: {error}") from None
            with (path := unpacked).open("rb") as copied:
                start = copied.read(16)
    for mark, storage in zip(MARKS, _STORAGES, strict=True):
        if start.startswith(mark):
            return storage(path)
    raise UsageError(f"{Path(file.name).name} is not an MCAP file, an SQLite bag or a ROS 1 bag")


class Bag:
    def __init__(self, path: Path, stack: ExitStack) -> None:
        paths = files_in(path) if path.is_dir() else [path]
        if len({re.sub(r"_\d+\..*", "", each.name) for each in paths}) > 1:
            names = listing(each.name for each in paths)
            raise UsageError(f"it holds several bags: {names}. Name one of them")
        self._empty = [each for each in paths if not each.stat().st_size]
        self._files = {each: _storage(each, stack) for each in paths if each not in self._empty}
        self._topics = {n: t for each in self._files.values() for n, t in each.topics().items()}
        self.types = {
            name: type_name(topic.type) if topic.encoding in ("cdr", "ros1") else topic.encoding
            for name, topic in self._topics.items()
        }
        self._decoders: dict[str, Callable[[bytes], Any]] = {}
        if not self._topics:
            raise UsageError("it has no message" + ", and is cut off" * bool(self.cut_files))

    @property
    def cut_files(self) -> list[str]:
        """Those that have been found to be cut off or damaged."""
        cut = [path for path, storage in self._files.items() if storage.is_cut]
        return [path.name for path in cut + self._empty]

    def messages(self, topics: Collection[str]) -> Iterator[Message]:
        for storage in self._files.values():
            yield from storage.messages(topics)

    def decode(self, topic: str, data: bytes) -> Any:
        try:
            if topic not in self._decoders:
                self._decoders[topic] = decoder(self._topics[topic])
            is_packed = data.startswith(ZSTD)  # by `ros2 bag record --compression-mode message`
            return self._decoders[topic](zstandard.decompress(data) if is_packed else data)
        except (SerdeError, ValueError, zstandard.ZstdError) as error:
            raise UsageError(f"{topic}: {error}") from None


@contextmanager
def opened(path: Path) -> Iterator[Bag]:
    with ExitStack() as stack:
        yield Bag(path, stack)
