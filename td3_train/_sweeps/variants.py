"""The settings that a sweep compares: a grid, times the draws of a random search."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from td3_serve._shared.errors import UsageError, did_you_mean, listing
from td3_train._config.settings import Settings, known_name, parse_value
from td3_train._config.toml_file import read_toml

MOST_TRIALS = 10_000
_KINDS = ("choice", "uniform", "log_uniform", "integer")
_NOT_VARIED = {"seed": "Use --seeds", "env": "Returns on different envs cannot be ranked"}


def _name(key: str) -> str:
    """A setting, or `env_kwargs.KEY`."""
    first, dot, rest = key.partition(".")
    name = known_name(first)
    if name in _NOT_VARIED:
        raise UsageError(f"a sweep cannot vary {name}. {_NOT_VARIED[name]}")
    return name + dot + rest.strip()


def _by_name(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for key, value in pairs:
        if (name := _name(key)) in named:
            raise UsageError(f"{name} is varied twice. Give all its values in one place")
        named[name] = value
    return named


def _split(text: str) -> list[str]:
    """At the commas outside brackets and quotes."""
    values, depth = [""], 0
    for token in re.findall(r""""(?:\\.|[^"\\])*"|'[^']*'|.""", text, re.DOTALL):
        depth += (token in ("[", "{", "(")) - (token in ("]", "}", ")"))
        if token == "," and depth == 0:
            values.append("")
        else:
            values[-1] += token
    return [value.strip() for value in values if value.strip()]


def parse_grid(options: Iterable[str]) -> dict[str, list[Any]]:
    """`KEY=V1,V2` texts. Each value is as after `--set`, with a list in brackets."""
    pairs = []
    for option in options:
        key, _, text = option.partition("=")
        if not (values := _split(text)):
            raise UsageError(f"--grid takes KEY=V1,V2, not {option!r}")
        pairs.append((key, [parse_value(value) for value in values]))
    return _by_name(pairs)


def _draw(name: str, rule: Any, count: int, random: np.random.Generator) -> list[Any]:
    if isinstance(rule, list):
        rule = {"choice": rule}
    if not isinstance(rule, dict) or len(rule) != 1:
        raise UsageError(f"{name} needs a list of values, or a range as {{uniform = [LOW, HIGH]}}")
    ((given, values),) = rule.items()
    kind = given.lower().replace("-", "_").replace("loguniform", "log_uniform")
    if kind not in _KINDS:
        raise UsageError(
            f"{name}: {given!r} is none of {listing(_KINDS)}.{did_you_mean(kind, _KINDS)}"
        )
    if not isinstance(values, list) or not values:
        raise UsageError(f"{name}: {kind} needs a list of values")
    if kind == "choice":
        return [values[i] for i in random.integers(len(values), size=count)]
    types = (int,) if kind == "integer" else (int, float)
    if len(values) != 2 or not all(type(v) in types and abs(v) < 1e18 for v in values):
        whole = "whole " if kind == "integer" else ""
        raise UsageError(f"{name}: {kind} needs two {whole}numbers, as [LOW, HIGH]")
    low, high = values
    if low > high or (kind == "log_uniform" and low <= 0):
        positive = " and above 0" if kind == "log_uniform" else ""
        raise UsageError(f"{name}: LOW must be at most HIGH{positive}, unlike in {values}")
    if kind == "integer":
        return list(map(int, random.integers(low, high, count, endpoint=True)))
    shares = random.random(count)
    drawn = low + (high - low) * shares if kind == "uniform" else low * (high / low) ** shares
    # Rounded to be readable, and to two more digits than it takes to tell LOW from HIGH.
    digits = 3 + math.floor(
        math.log10(max(abs(low), abs(high)) / (high - low)) if low < high else 14
    )
    return [min(max(float(f"{value:.{max(digits, 3)}g}"), low), high) for value in drawn]


def read_search(path: Path) -> list[Settings]:
    """The same file always gives the same draws."""
    pairs = [(key.strip().lower(), value) for key, value in read_toml(path).items()]
    table = dict(pairs)
    try:
        samples, seed, space = table.get("samples"), table.get("seed", 0), table.get("space")
        if len(pairs) != len(table) or table.keys() - {"samples", "seed", "space"}:
            raise UsageError(
                "it takes samples, seed and [space], each once. Settings go in [space]"
            )
        if type(samples) is not int or not 1 <= samples <= MOST_TRIALS:
            raise UsageError(f"it needs `samples = N` before [space], from 1 to {MOST_TRIALS:,}")
        if type(seed) is not int or seed < 0:
            raise UsageError("its seed must be a whole number, from 0 up")
        if not isinstance(space, dict) or not space:
            raise UsageError("it needs a table [space], with the settings to vary")
        flat: list[tuple[str, Any]] = []
        for key, rule in space.items():
            is_nested = _name(key) == "env_kwargs" and isinstance(rule, dict)
            flat += [(f"{key}.{k}", v) for k, v in rule.items()] if is_nested else [(key, rule)]
        rules, random = _by_name(flat), np.random.default_rng(seed)
        columns = [_draw(name, rule, samples, random) for name, rule in rules.items()]
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    rows = {repr(row): row for row in zip(*columns, strict=True)}
    return [dict(zip(rules, row, strict=True)) for row in rows.values()]


def combine(grid: Mapping[str, Sequence[Any]], search: Path | None) -> list[Settings]:
    draws = read_search(search) if search else [{}]
    for key, values in grid.items():
        if (
            isinstance(values, str)
            or not isinstance(values, Sequence | np.ndarray)
            or not len(values)
        ):
            raise UsageError(f"the grid needs a list of values for {key}")
    axes = _by_name(grid.items())
    _by_name([*axes.items(), *draws[0].items()])
    if (count := len(draws) * math.prod(map(len, axes.values()))) > MOST_TRIALS:
        raise UsageError(
            f"that makes {count:,} settings, and a sweep has at most {MOST_TRIALS:,} trials"
        )
    points = [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]
    return [point | draw for point in points for draw in draws]
