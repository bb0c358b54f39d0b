"""The folder of a run that is training. It may be moved or deleted at any moment."""

import itertools
import os
import shutil
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

from td3_serve._shared.errors import Td3Error, UsageError
from td3_serve._shared.files import replacing
from td3_train._run import folder as run_folder


def _is_at(file: BinaryIO, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except OSError:
        return False


class LiveFolder:
    """It writes through a descriptor, which follows a move, and never through the folder's name.

    It also keeps the run's files open, so that what is deleted can be written again.
    """

    def __init__(self, path: Path) -> None:
        self._given, self._first = path, path.absolute()
        self._place: Path | None = None
        self._claim = ExitStack()
        self._files: dict[str, BinaryIO] = {}

    @property
    def path(self) -> Path:
        """Where it is now: as the user named it, while that name leads there."""
        with suppress(OSError):
            if self._place is None:
                return self._given if self._given.absolute() == self._first else self._first
            if self._given.samefile(self._place):
                return self._given
        return self._place.readlink() if self._place else self._first

    def claim(self, path: Path | None = None) -> None:
        """Until `close`, no other process can train in it."""
        path = path or self.path
        path.mkdir(parents=True, exist_ok=True)
        with ExitStack() as claim:
            claim.callback(os.close, descriptor := os.open(path, os.O_RDONLY | os.O_DIRECTORY))
            place = Path(f"/proc/self/fd/{descriptor}")
            claim.enter_context(run_folder.sole_writer(path, place))
            self._lock = claim.enter_context((place / run_folder.LOCK).open("rb"))
            self._claim, self._place = claim.pop_all(), place

    def close(self) -> None:
        self._given = self._first = self.path
        self._place = None
        while self._files:
            self._files.popitem()[1].close()
        self._claim.close()

    def write(self, writer: Callable[[Path], object]) -> None:
        """`writer` gets the folder. It is called again if that was deleted under its hands."""
        try:
            try:
                writer(self._whole())
            except (OSError, Td3Error):
                if not self._is_lost():
                    raise
                writer(self._whole())
        except OSError as error:
            name = error.filename and self._as_known(str(error.filename))
            raise OSError(error.errno, error.strerror or str(error), name) from None
        except Td3Error as error:
            raise type(error)(self._as_known(str(error))) from None
        self._keep_open()

    def _as_known(self, text: str) -> str:
        return text.replace(str(self._place), str(self.path))

    def _is_lost(self) -> bool:
        assert self._place
        return not _is_at(self._lock, self._place / run_folder.LOCK)

    def _keep_open(self) -> None:
        assert self._place
        for name in run_folder.FILES:
            old = self._files.get(name)
            if not (old and _is_at(old, self._place / name)):
                with suppress(OSError):
                    self._files[name] = (self._place / name).open("rb")
                    if old:
                        old.close()

    def _whole(self) -> Path:
        if is_lost := self._is_lost():
            self._claim_anew()
        assert self._place
        for name, file in self._files.items():
            if not os.path.lexists(self._place / name):
                with replacing(self._place / name) as partial, partial.open("wb") as copy:
                    file.seek(0)
                    shutil.copyfileobj(file, copy)
        if is_lost:
            warnings.warn(
                f"the run's folder was deleted, so it is written again, as {self.path}",
                stacklevel=1,
            )
        return self._place

    def _claim_anew(self) -> None:
        """Under its first name, unless another run has taken that."""
        assert self._place
        old, latest = self._claim, self._files.get(run_folder.LATEST)
        first = self._first.resolve()
        others = (first.with_name(f"{first.name}-{n}") for n in itertools.count(2))
        if latest and _is_at(latest, self._place / run_folder.LATEST):  # only the lock is gone
            first = self._place.readlink()
        for path in itertools.chain([first], others):
            is_ours = latest and _is_at(latest, path / run_folder.LATEST)
            if is_ours or not os.path.lexists(path) or (path.is_dir() and not os.listdir(path)):
                with suppress(UsageError):  # another run has been quicker
                    self.claim(path)
                    return old.close()
