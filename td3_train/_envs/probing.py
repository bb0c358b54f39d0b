"""Finds out whether a wrapper is affine, by calling a copy of it."""

import warnings
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import VectorWrapper

from td3_serve._shared.observation import Doubles
from td3_train._envs.affine import Affine
from td3_train._envs.isolation import Isolated
from td3_train._envs.spaces import bounds_of, leaves
from td3_train._envs.terms import SpaceTerm, nested, terms_of

# Of a map that is not elementwise, each input takes a call, and its matrix is stored.
_MOST_WEIGHTS = 1 << 18
# So long a step that no offset, and no rounding to float32, shows in the slope.
_LONG_STEP = 2.0**50

_Function = Callable[[Doubles], Doubles]


@dataclass(frozen=True)
class WrapperMethod:
    """A wrapper, with the method that changes what passes it."""

    wrapper: Any
    method: str
    takes: gymnasium.Space[Any]
    gives: gymnasium.Space[Any]
    # The ids of what the envs beneath it hold.
    shared: Collection[int]

    def isolated(self) -> Isolated:
        return Isolated(self.wrapper, self.method, self.shared)


def _call(layer: WrapperMethod, wrapper: Any, is_typed: bool, rows: Doubles) -> Doubles:
    """In float64, or in the types of the space."""
    takes = [
        SpaceTerm(t.path, t.shape, t.dtype if is_typed else "float64")
        for t, _ in terms_of(layer.takes)
    ]
    gives = [term for term, _ in terms_of(layer.gives)]
    is_vector = isinstance(wrapper, VectorWrapper)
    count, results = layer.wrapper.num_envs if is_vector else 1, []
    for start in range(0, len(rows), count):
        batch = np.resize(rows[start : start + count], (count, rows.shape[1]))
        given = nested(takes, batch if is_vector else batch[0], np.copy)
        result = getattr(wrapper, layer.method)(given)
        parts = dict(leaves(result)) if gives[0].path else {"": result}
        results.append(
            np.hstack([np.array(parts[t.name], float).reshape(count, t.size) for t in gives])
        )
    return np.concatenate(results)[: len(rows)]


def _slopes(function: _Function, base: Doubles, steps: Doubles) -> Doubles | None:
    """The matrix, or for a large map its diagonal."""
    outputs = len(function(base[None])[0])
    if outputs * len(base) <= _MOST_WEIGHTS:
        up, down = (function(base + sign * np.diag(steps)) for sign in (1, -1))
        return (up - down).T / (2 * steps)
    up, down = function(np.array([base + steps, base - steps]))
    return (up - down) / (2 * steps) if outputs == len(base) else None


def _within(ends: Doubles, random: np.random.Generator) -> Doubles:
    """Corners, points all over, and points ever nearer to the middle and to zero."""
    size = ends.shape[1]
    shares = np.vstack(
        [
            np.zeros(size),
            np.ones(size),
            random.integers(0, 2, (32, size)),
            random.random((64, size)),
        ]
    )
    near = (
        random.uniform(-0.5, 0.5, (24, size))
        * np.geomspace(1e-6, 1, 24)[:, None]
        * np.ptp(ends, axis=0)
    )
    points = [ends[0] + shares * np.ptp(ends, axis=0), ends.mean(0) + near, near]
    return np.vstack(points).clip(ends[0], ends[1])


def _anywhere(centre: Doubles, random: np.random.Generator) -> Doubles:
    """Of every size, since a clip may come at any, and a dead band too."""
    sizes = np.geomspace(1e-9, 1e12, 43)[:, None]
    draws = random.standard_normal((len(sizes), len(centre)))
    mixed = draws * random.choice(sizes[:, 0], draws.shape)
    return np.vstack([0 * centre, draws * sizes, -draws * sizes, centre + draws * sizes, mixed])


def _fit(layer: WrapperMethod, domain: Doubles | None) -> Affine | None:
    isolated, random = layer.isolated(), np.random.default_rng(0)
    wrapper, declared = isolated.wrapper, bounds_of(layer.takes)
    before, function = (
        Isolated(wrapper, layer.method).fingerprint,
        partial(_call, layer, wrapper, False),
    )
    size = declared.shape[1]
    centre = np.zeros(size) if domain is None else domain.mean(0)
    steps = np.full(size, _LONG_STEP) if domain is None else np.ptp(domain, axis=0) / 2
    if (weights := _slopes(function, centre, steps)) is None or not np.isfinite(weights).all():
        return None
    found = Affine.of(weights, centre, function(centre[None]))
    special = np.outer(isolated.numbers[:200], np.ones(size))
    if domain is None:
        # Where its result is near zero, a wrapper that computes in float32 rounds least.
        centre = found.inverse(np.zeros(len(found.offset))).astype(np.float32).astype(float)
        found = Affine.of(weights, centre, function(centre[None]))
        points = np.vstack([_anywhere(centre, random), special])
        # The guard refuses a NaN, so a wrapper that replaces it cannot be left out.
        if not np.isnan(
            function(np.full((1, size), np.nan))[0, found.magnified(np.ones(size)) > 0]
        ).all():
            return None
        domain = np.where(
            np.isfinite(declared), declared, np.clip(centre, *declared) + np.array([[-1], [1]])
        )
    else:
        points = np.clip(special, *domain)
    inside = _within(domain, random)
    points = np.vstack([points, inside])
    dtypes = [term.dtype for term, _ in terms_of(layer.takes) for _ in range(term.size)]
    for dtype in set(dtypes):
        columns = np.equal(dtypes, dtype)
        inside[:, columns] = inside[:, columns].astype(dtype)
    tried = (points, function(points)), (inside, _call(layer, wrapper, True, inside))
    is_affine = all(
        (np.abs(got - found(rows)) <= found.rounding(rows)).all() for rows, got in tried
    )
    return found if is_affine and Isolated(wrapper, layer.method).fingerprint == before else None


def affine_map(layer: WrapperMethod, domain: Doubles | None = None) -> Affine | None:
    """The wrapper's map, if it is affine: everywhere, or from low to high of a finite `domain`."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        try:
            return _fit(layer, domain)
        except Exception:  # the user's code, on input that it may not expect
            return None
