"""Replacing a file so that it is either the old one or the new one, and noticing that."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def cleaning_up_on_signals() -> Iterator[None]:
    """SIGTERM and SIGHUP still end the process, but only after the block's `finally` clauses."""
    received = []

    def unwind(number: int, _: object) -> None:
        received.append(number)
        raise SystemExit(128 + number)

    is_main = threading.current_thread() is threading.main_thread()
    fatal = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) == signal.SIG_DFL]
    for number in fatal * is_main:
        signal.signal(number, unwind)
    try:
        yield
    finally:
        for number in fatal * is_main:
            if signal.getsignal(number) is unwind:
                signal.signal(number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])


@contextmanager
def errors_naming(path: Path, partial: Path) -> Iterator[None]:
    """An error about `partial`, or about no file, names `path`, which is what the user knows."""
    try:
        yield
    except OSError as error:
        if error.filename not in (None, str(partial), partial):
            raise
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None


def _copy_permissions(old: Path, new: Path, also: int = 0) -> None:
    with suppress(OSError):  # there is no old file, or the file system has no permissions
        facts = old.stat()
        new.chmod(facts.st_mode & 0o777 | also)
        os.chown(new, -1, facts.st_gid)
        os.chown(new, facts.st_uid, -1)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a path to write to, which becomes `path` once it is whole and on disk."""
    partial = path.with_name(f".{path.name[:50]}.{os.urandom(4).hex()}.partial")
    with cleaning_up_on_signals(), errors_naming(path, partial):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            partial.touch(exist_ok=False)
            _copy_permissions(path, partial, also=0o600)  # a private file is never readable
            yield partial
            _sync(partial)
            _copy_permissions(path, partial)
            partial.replace(path)
            with suppress(OSError):  # not every file system syncs a folder
                _sync(path.parent)
        finally:
            with suppress(OSError):
                partial.unlink()


def write_atomically(path: Path, data: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(data)


def fingerprint(path: Path) -> tuple[int, ...] | None:
    """It differs once the file has been written to or replaced. None if there is no file."""
    try:
        facts = path.stat()
    except (OSError, ValueError):
        return None
    return facts.st_dev, facts.st_ino, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns
