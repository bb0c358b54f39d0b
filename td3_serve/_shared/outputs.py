"""The one way in which a command writes the file that the user named (docs/outputs.md)."""

import os
import re
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING, Any

from td3_serve._shared.errors import UsageError
from td3_serve._shared.files import cleaning_up_on_signals, errors_naming, replacing
from td3_serve._shared.own_files import MARK, Kind, is_own, signed_spec, stamp

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_NOUNS: dict[Kind, str] = {
    "policy": "a policy file",
    "header": "a C header",
    "spec": "a spec",
    "actions": "a CSV file of actions",
    "plot": "a plot",
    "video": "a video",
    "mcap": "an MCAP file",
}
# The usual extensions, and others that are taken too.
_EXTENSIONS: dict[Kind, tuple[str, str]] = {
    "policy": (".onnx or .pt", ""),
    "header": (".h", ""),
    "spec": (".toml", ""),
    "actions": (".csv", ".txt .log .dat .out .tmp"),
    "plot": (".png, .svg or .pdf", ".eps .ps .svgz .jpg .jpeg .tif .tiff .webp"),
    "video": (".mp4, .webm or .gif", ""),
    "mcap": (".mcap", ""),
}


def _format_of(path: Path, kind: Kind) -> str | None:
    """None if the name promises a format that this kind of output is not written in."""
    suffix = path.suffix.lower()
    is_known = suffix in re.findall(r"\.\w+", " ".join(_EXTENSIONS[kind]))
    if kind == "actions":  # a name such as /dev/stdout or gain0.5 promises nothing
        return "csv" if is_known or not re.match(r"\.[a-z]", suffix) else None
    return suffix[1:] if is_known else None


def descriptor_of(path: Path) -> int | None:
    """The open file that a name such as /dev/stdout stands for."""
    name = os.path.abspath(path)
    number = re.fullmatch(r"/(?:dev|proc/self)/fd/(\d+)", name)
    return int(number[1]) if number else {"/dev/stdout": 1, "/dev/stderr": 2}.get(name)


def _is_same_file(one: str | os.PathLike[str], other: str | os.PathLike[str]) -> bool:
    with suppress(OSError):
        return os.path.samefile(one, other)
    return False


class Output:
    """A file that a command is going to write. Making one refuses a bad name before any work."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        kind: Kind,
        *,
        inputs: Iterable[str | os.PathLike[str] | None] = (),
        force: bool = False,
        columns: Sequence[str] = (),
    ) -> None:
        """`columns` are for "actions": the names by which its earlier output is known."""
        self.path = Path(path)
        self._kind, self._force, self._columns = kind, force, columns
        self._inputs = [each for each in inputs if each]
        self._descriptor = descriptor_of(self.path)
        self._target = Path(os.path.realpath(path)) if self.path.is_symlink() else self.path
        if self.path.is_dir():
            raise UsageError(f"{path} is a folder. Name a file in it")
        self.format = _format_of(self.path, kind) or ""
        if not self.format:
            raise UsageError(
                f"the name of {_NOUNS[kind]} must end in {_EXTENSIONS[kind][0]}, unlike {path}"
            )
        self._expect_replaceable()
        if not self._is_stream():
            self._expect_writable_target()

    def _facts(self) -> os.stat_result | None:
        try:
            return self.path.stat()
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise UsageError(f"{self.path} cannot be written: {error.strerror}") from None

    def _is_stream(self) -> bool:
        facts = self._facts()
        return facts is not None and (
            self._descriptor is not None or not stat.S_ISREG(facts.st_mode)
        )

    def _expect_writable_target(self) -> None:
        if self._target.suffix and _format_of(self._target, self._kind) != self.format:
            raise UsageError(
                f"{self.path} is a link to {self._target}, whose name promises another format"
            )
        folder = next(each for each in self._target.absolute().parents if each.exists())
        if not folder.is_dir():
            raise UsageError(f"{self.path} cannot be written: {folder} is not a folder")
        if not os.access(folder, os.W_OK | os.X_OK):
            raise UsageError(f"{self.path} cannot be written: the folder {folder} is read-only")

    def _expect_replaceable(self) -> None:
        facts = self._facts()
        if facts is None or self._force:
            return
        is_file = stat.S_ISREG(facts.st_mode)
        if is_file and any(_is_same_file(self.path, each) for each in self._inputs):
            reason = "which is an input of this command"
        elif stat.S_ISBLK(facts.st_mode):
            reason = "which is a disk"
        elif self._is_stream():
            return
        elif facts.st_size and not is_own(self.path, self._kind, self._columns):
            reason = f"which is not {_NOUNS[self._kind]} as td3 wrote it"
        elif not (facts.st_mode & 0o222 and os.access(self.path, os.W_OK)):
            reason = "which is read-only"
        else:
            return
        raise UsageError(
            f"that would overwrite {self.path}, {reason}. Choose another name, or give --force"
        )

    @contextmanager
    def _streaming(self) -> Iterator[Path]:
        """By way of a file: some formats need to seek, and a failure then sends nothing."""
        with cleaning_up_on_signals(), tempfile.TemporaryDirectory(prefix="td3-") as folder:
            partial = Path(folder, "output")
            with errors_naming(self.path, partial):
                yield partial
                sys.stdout.flush()
                # Opened again by its name, a redirected stdout would start from its beginning.
                where = self.path if self._descriptor is None else os.dup(self._descriptor)
                with partial.open("rb") as source, open(where, "wb") as stream:
                    shutil.copyfileobj(source, stream)

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Gives a path to write to, whose content becomes the output if the block succeeds."""
        with self._streaming() if self._is_stream() else replacing(self._target) as partial:
            yield partial
            if self._kind == "spec":
                partial.write_bytes(signed_spec(partial.read_bytes()))
            elif self._kind in ("actions", "plot"):
                stamp(partial, self._kind)
            self._expect_replaceable()  # a file may have appeared during the work

    def write(self, data: bytes) -> None:
        with self.writing() as partial:
            partial.write_bytes(data)

    def write_figure(self, figure: "Figure", dpi: int) -> None:
        key = {"png": "Software", "svg": "Creator", "pdf": "Creator"}.get(self.format)
        options: dict[str, Any] = {"metadata": {key: MARK}} if key else {}
        with self.writing() as partial:
            figure.savefig(partial, format=self.format, dpi=dpi, **options)


def expect_distinct(*outputs: Output | None) -> None:
    """Refuses two outputs of one command that are one file."""
    for one, other in combinations([each.path for each in outputs if each], 2):
        if os.path.realpath(one) == os.path.realpath(other) and not one.is_char_device():
            raise UsageError(f"{one} and {other} are the same file. Give each output its own")
