"""A spec's [normalizer], with the file of statistics that it names."""

import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from td3_serve import _core
from td3_serve._shared.errors import UsageError, listing
from td3_serve._shared.observation import Doubles
from td3_train._importers.normalizer import FORMULAS, StoredNormalizer
from td3_train._spec.schema import NormalizerSpec

_ARRAYS, _CONSTANTS = ("mean", "var", "std"), ("epsilon", "clip")


def _read_arrays(path: Path) -> dict[str, Doubles]:
    """A name is `mean`, or `TERM/mean` for one term of the observation."""
    try:
        with np.load(path, allow_pickle=False) as arrays:
            if sum(entry.file_size for entry in arrays.zip.infolist()) > _core.max_file_bytes:
                raise ValueError(f"it is past the limit of {_core.max_file_bytes} bytes")
            known = [name for name in arrays if name.rpartition("/")[2] in _ARRAYS + _CONSTANTS]
            return {name.removeprefix("/"): arrays[name].astype(float).ravel() for name in known}
    except (ValueError, TypeError, EOFError, MemoryError, zipfile.BadZipFile) as error:
        raise UsageError(f"{path} is not an .npz file of numbers: {error}") from None


def _whole(formula: str, numbers: Mapping[str, Doubles], prefix: str = "") -> StoredNormalizer:
    mean, variance, deviation = (numbers.get(prefix + name) for name in _ARRAYS)
    constants = {name: numbers[name] for name in _CONSTANTS if name in numbers}
    if mean is not None and deviation is not None:
        return StoredNormalizer(formula, mean, deviation, **constants)
    if mean is not None and variance is not None:
        return StoredNormalizer.of_variance(formula, mean, variance, **constants)
    raise UsageError(
        "[normalizer] needs mean, and var or std, as lists or in its file. If observations were "
        'not normalised, give only formula = "none"'
    )


def _by_term(
    formula: str, numbers: Mapping[str, Doubles], terms: Sequence[tuple[str, int]]
) -> StoredNormalizer:
    """A term without statistics passes as it is, and is not clipped."""
    covered = {name.rpartition("/")[0] for name in numbers if "/" in name}
    if unknown := covered - dict(terms).keys():
        raise UsageError(
            f"the normaliser has statistics for {listing(sorted(unknown))}, but the network's "
            f"inputs are {listing(dict(terms)) or 'one flat observation'}"
        )
    columns = []
    for name, size in terms:
        part = _whole(formula, numbers, f"{name}/") if name in covered else None
        if part and {len(part.mean), len(part.deviation)} != {size}:
            raise UsageError(f"the statistics of {name!r} do not fit its {size} elements")
        values = (part.mean, part.divisor, part.limit) if part else (0, 1, np.inf)
        columns.append([np.broadcast_to(each, size) for each in values])
    mean, divisor, limit = np.concatenate(columns, axis=1)
    return StoredNormalizer("standard", mean, divisor, clip=limit)


def from_spec(
    table: NormalizerSpec,
    spec: Path | None,
    terms: Sequence[tuple[str, int]],
    own: StoredNormalizer | None,
) -> StoredNormalizer | None:
    """`own` is the source's, whose epsilon and clip the table may replace."""
    path = spec.parent / table.file.replace("\\", "/") if spec and table.file else None
    given = table.model_dump(exclude={"formula", "file"}, exclude_none=True)
    numbers = (_read_arrays(path) if path else {}) | {k: np.ravel(v) for k, v in given.items()}
    if table.formula not in FORMULAS:
        if numbers:
            raise UsageError('[normalizer] has numbers, but the formula "none"')
        return own
    for name in numbers.keys() & _CONSTANTS:
        if len(numbers[name]) != 1 or not numbers[name][0] >= 0 or not numbers.get("clip", [1])[0]:
            raise UsageError("the normaliser's epsilon and clip are one positive number each")
    if own:
        if numbers.keys() - set(_CONSTANTS):
            raise UsageError(
                "the file has a normaliser of its own. Take the statistics out of [normalizer]"
            )
        return replace(own, formula=table.formula, **numbers)
    if any("/" in name for name in numbers):
        return _by_term(table.formula, numbers, terms)
    return _whole(table.formula, numbers)
