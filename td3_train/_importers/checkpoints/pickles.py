"""Opens what torch.save and pickle wrote, without running anything from the file."""

import io
import pickle
import pickletools
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from td3_serve._shared.errors import PolicyError
from td3_train._importers import conversions


def _refusal(data: bytes, error: Exception) -> PolicyError:
    start = "it is a pickle of Python objects, and td3 runs no code from a file."
    if b"VecNormalize" in data:
        return PolicyError(f"{start} {conversions.SAVE_VEC_NORMALIZE}")
    if not isinstance(error, pickle.UnpicklingError):
        return PolicyError(
            "it is a truncated or damaged checkpoint, or a pickle that torch did not write"
        )
    is_module = b"_forward_hooks" in data
    advice = conversions.PICKLED_MODULE if is_module else conversions.PICKLED_EXTRAS
    return PolicyError(f"{start} {advice}")


class Ignored:
    """Stands in for NumPy's scalars, such as a best score, so that none of its code is needed."""

    def __init__(self, *_: object) -> None: ...
    def __setstate__(self, _: object) -> None: ...


class _DataType:
    def __init__(self, code: str, *_: object) -> None:
        self.code = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.code = f"{state[1]}{self.code}"  # the byte order


class Array(Ignored):
    """Stands in for a NumPy array. `tensor` is None unless it holds plain numbers."""

    tensor: torch.Tensor | None = None

    def __setstate__(self, state: Any) -> None:
        _, shape, kind, is_fortran, data = state
        if kind.code[1] in "fiub":
            values = np.frombuffer(data, kind.code).reshape(shape, order="F" if is_fortran else "C")
            self.tensor = torch.tensor(values.astype(np.float64))


class _Fields(dict[str, Any]):
    """Stands in for an object that is only its attributes."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.update(state)


_STAND_INS: list[Any] = [
    (_DataType, "numpy.dtype"),
    (Ignored, "numpy.ndarray"),
    *((Ignored, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
    *((Array, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")),
    (_Fields, "argparse.Namespace"),
    *((Ignored, f"pathlib{m}.{os}Path") for m in ("", "._local") for os in ("Posix", "Windows")),
    (_Fields, "tianshou.utils.statistics.RunningMeanStd"),
]


def load_checkpoint(data: bytes) -> Any:
    try:
        with warnings.catch_warnings(), torch.serialization.safe_globals(_STAND_INS):
            warnings.simplefilter("ignore")
            return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except Exception as error:  # whatever a damaged file leads to
        raise _refusal(data, error) from None


def literals(data: bytes) -> Iterator[str | bytes | bool]:
    """The texts, byte strings and truth values that a pickle spells out, in its order."""
    for opcode, value, _ in pickletools.genops(data):
        if opcode.name in ("NEWTRUE", "NEWFALSE"):
            yield opcode.name == "NEWTRUE"
        elif isinstance(value, str | bytes | bytearray):
            yield value if isinstance(value, str) else bytes(value)
