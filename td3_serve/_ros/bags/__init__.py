"""Bags. Telling one from another log needs none of the libraries that reading it does."""

import re
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING

from td3_serve._shared.libraries import require

if TYPE_CHECKING:
    from td3_serve._ros.bags.bag import Bag

# How an MCAP file, an SQLite database and a ROS 1 bag begin.
MARKS = b"\x89MCAP0\r\n", b"SQLite format 3\0", b"#ROSBAG V2.0\n"
ZSTD = b"\x28\xb5\x2f\xfd"
_NAME = re.compile(r"[^.].*\.(mcap|db3|bag)(\.zstd|\.active)?", re.IGNORECASE)


def files_in(folder: Path) -> list[Path]:
    """In the order of their numbers. metadata.yaml is missing after a crash, so it is not asked."""
    files = [each for each in folder.iterdir() if _NAME.fullmatch(each.name) and each.is_file()]
    # `ros2 bag play` leaves an unpacked copy beside a compressed file.
    files = [each for each in files if each.suffix != ".zstd" or each.with_suffix("") not in files]
    return sorted(files, key=lambda each: (len(each.name.partition(".")[0]), each.name))


def bag_at(path: Path) -> Path | None:
    """The bag's folder or file, if that is what the path names."""
    path = path.parent if path.name == "metadata.yaml" and path.is_file() else path
    if not path.is_file():  # a pipe must not be read twice
        return path if path.is_dir() and files_in(path) else None
    with path.open("rb") as file:
        start = file.read(16)
    is_packed = start.startswith(ZSTD) and _NAME.fullmatch(path.name)
    return path if is_packed or start.startswith(MARKS) else None


def open_bag(path: Path) -> "AbstractContextManager[Bag]":
    require("rosbags", "mcap")
    from td3_serve._ros.bags.bag import opened

    return opened(path)
