"""The file of `td3 import --spec`. docs/importing.md describes it."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from td3_serve import _core
from td3_serve._errors import UsageError, did_you_mean
from td3_serve._observation import Doubles
from td3_train._config.schema import ActionKind
from td3_train._config.settings import read_toml
from td3_train._importers.network import Bounds

Number = Annotated[float, Field(allow_inf_nan=False, ge=-3e38, le=3e38)]
Numbers = Number | list[Number]
Limits = float | list[float]
Pairs = list[float] | list[list[float]]
Name = Annotated[str, Field(min_length=1)]
Length = Annotated[int, Field(ge=1, le=250)]
TermKind = Literal[
    "joint_position",
    "joint_velocity",
    "angular_velocity",
    "linear_velocity",
    "gravity",
    "velocity_command",
    "unknown",
]

_EXPECTED = {
    **dict.fromkeys(
        ["scale", "safe", "low", "high", "mean", "var", "std"], "a number or a list of numbers"
    ),
    **dict.fromkeys(["range", "clip", "raw_clip", "limit"], "[low, high] or a list of such pairs"),
    "offset": 'a number, a list of numbers, or for a term "action"',
    "kind": f"one of {', '.join(get_args(ActionKind))}, or a list of those",
    "names": 'a list of names, or for a term "action"',
}


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        lowered = {key.lower(): value for key, value in table.items()}
        if len(lowered) != len(table):
            raise ValueError("a key is given twice, in two spellings")
        for key in lowered.keys() - cls.model_fields.keys():
            raise ValueError(f"there is no key {key!r}.{did_you_mean(key, cls.model_fields)}")
        return lowered


class Action(_Table):
    names: list[Name] | None = None
    scale: Numbers | None = None
    offset: Numbers | None = None
    raw_clip: Pairs | None = None
    low: Limits = -np.inf
    high: Limits = np.inf
    safe: Numbers | None = None
    extras: dict[Name, Numbers] = {}
    kind: ActionKind | list[ActionKind] | None = None
    safe_time: Annotated[Number, Field(ge=0)] | None = None
    safe_extras: dict[Name, Numbers] = {}

    @property
    def rescales(self) -> bool:
        return self.scale is not None or self.offset is not None


class History(_Table):
    length: Length
    layout: Literal["by_term", "by_frame"]
    order: Literal["oldest_first", "newest_first"]
    fill: Literal["first", "zeros"]


class Term(_Table):
    name: Name
    names: list[Name] | Literal["action"] | None = None
    size: Annotated[int, Field(ge=1, le=_core.max_elements)] | None = None
    scale: Numbers = 1
    offset: Numbers | Literal["action"] = 0
    clip: Pairs | None = None
    range: Pairs | None = None
    source: Literal["previous_action"] | None = None
    history: Length | None = None
    kind: TermKind | None = None
    limit: Pairs | None = None
    max_tilt: Annotated[float, Field(gt=0)] | None = None
    frozen_after: Annotated[float, Field(gt=0)] | None = None


class Statistics(_Table):
    formula: Literal["sb3", "rl_games", "rsl_rl", "skrl", "standard", "none"]
    file: str | None = None
    mean: list[Number] | None = None
    var: list[Number] | None = None
    std: list[Number] | None = None
    epsilon: Annotated[Number, Field(ge=0)] | None = None
    clip: Annotated[float, Field(gt=0)] | None = None


class Spec(_Table):
    period: Annotated[Number, Field(gt=0)] | None = None
    action: Action = Action()
    history: History | None = None
    observation: list[Term] = []
    normalizer: Statistics | None = None

    @model_validator(mode="after")
    def _history_is_whole(self) -> Self:
        if self.history and not self.observation:
            raise ValueError("[history] needs the [[observation]] terms that it stacks")
        for term in self.observation:
            if (term.history or 1) > 1 and not self.history:
                raise ValueError(
                    f"{term.name!r} has a history, so [history] must give length, layout, order "
                    "and fill"
                )
        return self

    @property
    def changes_values(self) -> bool:
        return bool(self.action.rescales or self.action.raw_clip or self.observation)

    def term_sizes(self) -> dict[str, int]:
        """What each term adds to the network's input. None, unless the spec alone tells all."""
        actions, length = len(self.action.names or ()), self.history.length if self.history else 1
        sizes = {
            t.name: (t.size or (len(t.names) if isinstance(t.names, list) else actions))
            * (t.history or length)
            for t in self.observation
        }
        return sizes if all(sizes.values()) else {}


def per_element(numbers: Any, size: int, what: str) -> Doubles:
    if isinstance(numbers, list) and len(numbers) != size:
        raise UsageError(f"{what} has {len(numbers)} numbers instead of {size}")
    return np.broadcast_to(np.array(numbers, np.float64), size)


def limits(pairs: Any, size: int, what: str) -> Bounds:
    if pairs is None:
        pairs = [-np.inf, np.inf]
    rows = pairs if pairs and isinstance(pairs[0], list) else [pairs]
    if len(rows) not in (1, size) or not all(len(row) == 2 and row[0] <= row[1] for row in rows):
        raise UsageError(f"{what} must be one [low, high], or {size} of those")
    low, high = np.broadcast_to(rows, (size, 2)).T
    return low, high


def expect_distinct(names: Sequence[str], what: str) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise UsageError(f"{what} {name!r} is given twice")


def _describe(error: Any, table: dict[str, Any]) -> str:
    path = list(error["loc"])
    depth = 3 if path[:1] == ["observation"] or path[1:2] in (["extras"], ["safe_extras"]) else 2
    key = path[:depth][-1] if path else ""
    if path[:1] == ["observation"] and len(path) > 1:
        term = next(terms for name, terms in table.items() if name.lower() == "observation")[
            path[1]
        ]
        path[1] = (term.get("name") or path[1]) if isinstance(term, dict) else path[1]
    place = ".".join(map(str, path[:depth]))
    if error["type"] == "missing":
        return f"{place} is missing, and has no default"
    if error["type"] == "value_error":
        return f"{place and place + ': '}{error['ctx']['error']}"
    if len(path) > depth and key in _EXPECTED:
        return f"{place} must be {_EXPECTED[key]}"
    return f"{place}: {error['msg'][0].lower()}{error['msg'][1:]}"


def read_spec(path: Path) -> Spec:
    table = read_toml(path)
    if not table:
        raise UsageError(f"{path} is empty")
    try:
        return Spec.model_validate(table)
    except ValidationError as error:
        raise UsageError(f"{path}: {_describe(error.errors()[0], table)}") from None
