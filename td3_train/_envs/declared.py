"""The spec that an env declares in `policy_spec`, as a run keeps it."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from td3_serve._shared.errors import UsageError
from td3_train._config.toml_file import read_toml


class LastAction(NamedTuple):
    """A term that is the last action: where it begins, and the actions at which it saturates."""

    start: int
    low: tuple[float, ...]
    high: tuple[float, ...]


@dataclass(frozen=True)
class DeclaredSpec:
    # The table, as JSON.
    text: str
    # For each element that the actor observes: the spec's term, and its scale.
    terms: tuple[str, ...] = ()
    scales: tuple[float, ...] = ()
    # None if older actions are observed too.
    last_actions: tuple[LastAction, ...] | None = ()


def spec_as_json(given: Any, what: str) -> str:
    """From a TOML file's path, or its table, which may hold arrays."""
    try:
        table = read_toml(Path(given)) if isinstance(given, str | os.PathLike) else given
    except OSError as error:
        raise UsageError(f"cannot read {what} from {given}: {error.strerror}") from None
    if not (isinstance(table, Mapping) and table):
        raise UsageError(f"{what} must be a table with a spec's keys, or a TOML file that has one")
    try:
        return json.dumps(dict(table), default=lambda array: array.tolist(), sort_keys=True)
    except (AttributeError, TypeError):
        raise UsageError(f"{what} may hold only text, numbers, lists, arrays and dicts") from None
