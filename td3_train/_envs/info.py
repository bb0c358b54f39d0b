"""The numbers in an env's `info`."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from td3_serve._shared.observation import Doubles
from td3_train._arrays import HOST, Flags, device_for, is_tensor

MOST_NAMES = 200
# Bookkeeping of vector envs and of RecordEpisodeStatistics.
_LEFT_OUT = frozenset(
    {"final_obs", "final_observation", "final_info", "env_id", "players", "elapsed_step"}
    | {"episode/r", "episode/l", "episode/t"}
)
_DEEPEST = 4
_NUMBERS = (float, int, np.floating, np.integer, np.bool_)


class Info(NamedTuple):
    """A row for each transition, and a column for each name. NaN where the env gave none."""

    names: tuple[str, ...]
    values: Doubles
    # The names whose values were truth values.
    flags: frozenset[str]
    # Those of which a vector env gave one number for all its envs.
    pooled: frozenset[str] = frozenset()

    def of_each_env(self) -> "Info":
        """Without the pooled numbers, which say nothing of just some of the envs."""
        if not self.pooled:
            return self
        is_pooled = [name in self.pooled for name in self.names]
        return self._replace(values=np.where(is_pooled, np.nan, self.values))

    def is_outcome(self) -> Flags:
        """By column: whether only the value at an episode's end counts."""
        return np.array([name in self.flags or "success" in name.lower() for name in self.names])

    def row(self, index: int) -> dict[str, float]:
        pairs = zip(self.names, self.values[index].tolist(), strict=True)
        return {name: value for name, value in pairs if value == value}


def _entries(info: Any, prefix: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Each name with its value, and the mask that a vector env gives for it."""
    for key, value in info.items() if isinstance(info, Mapping) else ():
        if not isinstance(key, str) or prefix + key in _LEFT_OUT or key.startswith("_"):
            continue
        if isinstance(value, dict):
            yield from _entries(value, f"{prefix}{key}/") if prefix.count("/") < _DEEPEST else ()
        elif type(value) is not int or abs(value) < 2**63:
            yield prefix + key, value, info.get(f"_{key}")


def _is_array(value: Any) -> bool:
    if is_tensor(value):
        return not (value.is_complex() or value.is_sparse)
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf"


def _is_flag(value: Any) -> bool:
    if is_tensor(value):
        return str(value.dtype) == "torch.bool"
    return isinstance(value, bool) or getattr(value, "dtype", None) == np.bool_


@functools.lru_cache
def _plain_numbers(keys: tuple[Any, ...], types: tuple[type, ...]) -> Info | None:
    """The names and flags of an info that has nothing but numbers."""
    are_named = all(isinstance(k, str) and k[:1] != "_" and k not in _LEFT_OUT for k in keys)
    if not (
        are_named and 0 < len(keys) <= MOST_NAMES and all(issubclass(t, _NUMBERS) for t in types)
    ):
        return None
    flags = (key for key, kind in zip(keys, types, strict=True) if kind in (bool, np.bool_))
    return Info(keys, np.zeros(0), frozenset(flags))


def of_single_envs(infos: Sequence[Any]) -> Info | None:
    first = infos[0]
    if type(first) is dict and (
        plain := _plain_numbers(tuple(first), tuple(map(type, first.values())))
    ):
        rows = [
            tuple(info.values())
            for info in infos
            if type(info) is dict and tuple(info) == plain.names
        ]
        if len(rows) == len(infos):  # as with most envs
            with suppress(OverflowError, TypeError, ValueError):
                return Info(plain.names, np.array(rows, float), plain.flags)
    found = [
        {
            name: value
            for name, value, _ in _entries(info)
            if isinstance(value, _NUMBERS) or (_is_array(value) and set(value.shape) <= {1})
        }
        for info in infos
    ]
    if not (names := tuple({name: None for row in found for name in row})[:MOST_NAMES]):
        return None
    values = [[_as_float(row.get(name, np.nan)) for name in names] for row in found]
    flags = (
        name
        for row in found
        for name, value in row.items()
        if type(value) is not float and _is_flag(value)
    )
    return Info(names, np.array(values), frozenset(flags))


def _as_float(value: Any) -> float:
    return float(value if isinstance(value, _NUMBERS) else value.item())


def _of_batch(info: Any, count: int) -> Info | None:
    """One number stands for all envs. Tensors come to the host together."""
    found = {
        name: (value, mask)
        for name, value, mask in _entries(info)
        if isinstance(value, _NUMBERS)
        or (_is_array(value) and value.shape in ((), (1,), (count,), (count, 1)))
    }
    if not (names := tuple(found)[:MOST_NAMES]):
        return None
    values, on_gpu = np.empty((len(names), count)), {}
    for i, name in enumerate(names):
        if (device := device_for(value := found[name][0])) is HOST:
            values[i] = np.ravel(HOST.put(value.double()) if is_tensor(value) else value)
        else:
            on_gpu[i], gpu = device.floats(value, name).reshape(-1).expand(count), device
    if on_gpu:
        values[list(on_gpu)] = HOST.put(gpu.xp.stack(list(on_gpu.values())))
    for i, name in enumerate(names):
        if _is_array(mask := found[name][1]) and mask.shape == (count,):
            values[i, HOST.put(mask) == 0] = np.nan
    flags = frozenset(name for name in names if _is_flag(found[name][0]))
    pooled = (n for n in names if count > 1 and getattr(found[n][0], "shape", ())[:1] != (count,))
    return Info(names, values.T, flags, frozenset(pooled))


def merged(parts: Sequence[tuple[Any, Info | None]], count: int) -> Info | None:
    """Each part fills these rows of `count`, in place of any before it."""
    names = tuple({name: None for _, part in parts if part for name in part.names})[:MOST_NAMES]
    values, flags = np.full((count, len(names)), np.nan), frozenset[str]()
    for rows, part in parts:
        values[rows] = np.nan
        for name, column in zip(part.names, part.values.T, strict=True) if part else ():
            if name in names:
                values[rows, names.index(name)] = column
        flags |= part.flags if part else frozenset()
    pooled = frozenset(name for _, part in parts if part for name in part.pooled)
    return Info(names, values, flags, pooled) if names else None


def of_vector_env(info: Any, ended: Flags) -> Info | None:
    """Where an env was reset in the same step, the step's own numbers are in `final_info`."""
    if isinstance(info, list):
        return of_single_envs(
            [each.get("final_info", each) if isinstance(each, Mapping) else {} for each in info]
        )
    numbers = _of_batch(info, len(ended))
    if not (ended.any() and isinstance(info, Mapping) and "final_info" in info):
        return numbers
    final = _of_batch(info["final_info"], len(ended))
    final = final and final._replace(values=final.values[ended])
    return merged([(slice(None), numbers), (ended, final)], len(ended))


class InfoMeans:
    """Over the steps that give a number; for an outcome such as success, over last steps."""

    def __init__(self) -> None:
        self._waiting: list[tuple[Info, Flags]] = []
        # For each name: the sum and the count.
        self._totals: dict[str, Doubles] = {}

    def add(self, info: Info | None, ended: Flags) -> None:
        """They are summed in bulk, since that costs a step of one env far less."""
        if info is None:
            return
        if self._waiting and (self._waiting[0][0].names != info.names or len(self._waiting) == 256):
            self._sum_up()
        self._waiting.append((info, ended))

    def _sum_up(self) -> None:
        if not self._waiting:
            return
        infos, ends = zip(*self._waiting, strict=True)
        self._waiting.clear()
        values = np.concatenate([each.values for each in infos])
        counts = np.isfinite(values) & (np.concatenate(ends)[:, None] | ~infos[0].is_outcome())
        totals = np.array([np.where(counts, values, 0).sum(0), counts.sum(0)]).T
        self._include(dict(zip(infos[0].names, totals, strict=True)))

    def _include(self, totals: Mapping[str, Doubles]) -> None:
        for name, total in totals.items():
            if name in self._totals or len(self._totals) < MOST_NAMES:
                self._totals[name] = self._totals.get(name, 0) + total

    def extend(self, other: "InfoMeans") -> None:
        other._sum_up()
        self._include(other._totals)

    def means(self) -> dict[str, float]:
        self._sum_up()
        return {
            name: float(total / count) for name, (total, count) in self._totals.items() if count
        }
