"""Logs in NumPy's formats. An array of shape (rows, n) has the columns NAME.0 to NAME.n-1."""

import io
import math
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.lib.recfunctions import structured_to_unstructured

from td3_serve._logs.left_out import LeftOut, Reason
from td3_serve._logs.log import MAX_COLUMNS, MAX_NAME, NOT_A_LOG, PIECE, TableLog
from td3_serve._shared.errors import UsageError
from td3_serve._shared.observation import Doubles

# An array that is stored column by column cannot be streamed.
_MAX_WHOLE_BYTES = 1 << 30
# For an array's header, its list of names, and one of its rows.
_MAX_PART_BYTES = 1 << 25
_MAX_ARRAYS = 10_000
_NAME_LISTS = ("observation_names", "obs_names", "names", "columns")
_DAMAGE = (ValueError, EOFError, zipfile.BadZipFile, zlib.error, NotImplementedError, RuntimeError)


@dataclass
class _Array:
    name: str
    file: IO[bytes]
    shape: tuple[int, ...]
    by_column: bool
    dtype: np.dtype[Any]

    @classmethod
    def open(cls, name: str, file: IO[bytes]) -> "_Array":
        old = npy.read_magic(file) == (1, 0)
        field = file.read(2 if old else 4)
        # NumPy would read a header of any length, and only then refuse it.
        header = io.BytesIO(
            field + file.read(min(int.from_bytes(field, "little"), _MAX_PART_BYTES))
        )
        read = npy.read_array_header_1_0 if old else npy.read_array_header_2_0
        return cls(name[:MAX_NAME], file, *read(header))

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def _fields(self) -> dict[str, np.dtype[Any]]:
        fields = {name: self.dtype[name] for name in self.dtype.names or ()} or {
            self.name: self.dtype
        }
        return {name: kind for name, kind in fields.items() if kind.base.kind in "biuf"}

    @cached_property
    def columns(self) -> list[str]:
        if not self.shape or self.dtype.hasobject or (self.dtype.names and len(self.shape) > 1):
            return []
        widths = {name: self.shape[1:] + kind.shape for name, kind in self._fields.items()}
        if sum(map(math.prod, widths.values())) > MAX_COLUMNS:
            return []  # such as camera frames
        return [
            f"{name}.{i}" if shape and name else name
            for name, shape in widths.items()
            for i in range(math.prod(shape))
        ]

    def take(self, count: int) -> Any:
        data = self.file.read(count * self.dtype.itemsize)
        if len(data) < count * self.dtype.itemsize:
            raise ValueError("it ends early")
        return np.frombuffer(data, self.dtype)

    def pieces(self, rows: int, total: int) -> Iterator[Doubles]:
        width, whole = math.prod(self.shape[1:]), None
        if self.by_column:
            if math.prod(self.shape) * self.dtype.itemsize > _MAX_WHOLE_BYTES:
                raise ValueError(f"in Fortran order, the limit is {_MAX_WHOLE_BYTES} bytes")
            whole = self.take(math.prod(self.shape)).reshape(self.shape, order="F")
        for first in range(0, total, rows):
            count = min(rows, total - first)
            piece = self.take(count * width) if whole is None else whole[first : first + count]
            if self.dtype.names:
                piece = structured_to_unstructured(piece[list(self._fields)], np.dtype(np.float64))
            yield piece.reshape(count, -1).astype(np.float64)


def _read(
    arrays: list[_Array],
    unreadable: Callable[[Exception], UsageError],
    left_out: LeftOut,
    needed: Sequence[int],
    optional: Sequence[int],
) -> Iterator[Doubles]:
    wanted = [*needed, *optional]
    widths = [len(array.columns) for array in arrays]
    owners = np.repeat(np.arange(len(arrays)), widths)
    used = np.unique(owners[wanted])
    places = np.searchsorted(np.flatnonzero(np.isin(owners, used)), wanted)
    if (row_bytes := sum(max(arrays[i].row_bytes, 8 * widths[i]) for i in used)) > _MAX_PART_BYTES:
        raise UsageError(f"a row is larger than the limit of {_MAX_PART_BYTES} bytes")
    rows = max(8 * PIECE // row_bytes, 1)
    total = min(arrays[i].shape[0] for i in used)
    if any(arrays[i].shape[0] > total for i in used):
        left_out.add(total + 1, Reason.no_action)
    try:
        for parts in zip(*(arrays[i].pieces(rows, total) for i in used), strict=True):
            yield np.hstack(parts)[:, places]
    except _DAMAGE as error:
        raise unreadable(error) from None


def _columns(arrays: list[_Array]) -> list[str]:
    """A list of names in the file names the columns of the one array that it fits."""
    columns, count = [], 0
    for array in arrays:
        columns.append(array.columns)
        if (count := count + len(array.columns)) > 3 * MAX_COLUMNS:
            raise UsageError(f"its arrays have more than the limit of {3 * MAX_COLUMNS} columns")
    for listed in arrays:
        if listed.name in _NAME_LISTS and listed.dtype.hasobject:
            raise UsageError(
                f"its array {listed.name!r} is pickled. Save it as numpy.array(names, str)"
            )
        if listed.name in _NAME_LISTS and listed.dtype.kind in "US" and len(listed.shape) == 1:
            fitting = [i for i, each in enumerate(columns) if len(each) == listed.shape[0]]
            fitting = [i for i in fitting if arrays[i].name.lower().startswith("obs")] or fitting
            if len(fitting) == 1:
                if listed.shape[0] * listed.dtype.itemsize > _MAX_PART_BYTES:
                    raise UsageError(
                        f"its array {listed.name!r} is larger than the limit of "
                        f"{_MAX_PART_BYTES} bytes"
                    )
                names = listed.take(listed.shape[0]).tolist()
                columns[fitting[0]] = [
                    (name if isinstance(name, str) else name.decode(errors="replace"))[:MAX_NAME]
                    for name in names
                ]
    return [name for each in columns for name in each]


def open_arrays(file: IO[bytes], is_zip: bool, stack: ExitStack) -> TableLog:
    def unreadable(error: Exception) -> UsageError:
        return UsageError(f"it is truncated or damaged: {error}")

    try:
        if is_zip:
            if not file.seekable():
                raise UsageError("a zip archive cannot be read from a pipe or a compressed file")
            archive = stack.enter_context(zipfile.ZipFile(file))
            names = [name for name in archive.namelist() if name.endswith(".npy")]
            if any(name.endswith((".pkl", ".pth")) for name in archive.namelist()) and not names:
                raise UsageError(f"this is a TorchScript policy or a checkpoint, {NOT_A_LOG}")
            if not names:
                raise UsageError(
                    "it is a zip archive without arrays. Unpack it, or save a spreadsheet as CSV"
                )
            if len(names) > _MAX_ARRAYS:
                raise UsageError(f"it has more than the limit of {_MAX_ARRAYS} arrays")
            arrays = [
                _Array.open(name[:-4], stack.enter_context(archive.open(name))) for name in names
            ]
        else:
            arrays = [_Array.open("", file)]
        columns = _columns(arrays)
    except UsageError:
        raise
    except _DAMAGE as error:
        raise unreadable(error) from None
    if not columns:
        raise UsageError(
            "it holds no array of numbers with rows. td3 does not read pickled objects"
        )
    lengths = [array.shape[0] for array in arrays for _ in array.columns]
    left_out = LeftOut()
    return TableLog(columns, partial(_read, arrays, unreadable, left_out), lengths, left_out)
