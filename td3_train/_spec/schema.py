"""The file of `--spec`. docs/spec.md describes it."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from td3_serve import _core
from td3_serve._shared.errors import UsageError, did_you_mean
from td3_serve._shared.kinds import fits
from td3_serve._shared.observation import Doubles
from td3_train._config.schema import ActionKind
from td3_train._config.toml_file import read_toml
from td3_train._spec.network import Bounds

Number = Annotated[float, Field(allow_inf_nan=False, ge=-3e38, le=3e38)]
Numbers = Number | list[Number]
Limits = float | list[float]
Pairs = list[float] | list[list[float]]
Name = Annotated[str, Field(min_length=1)]
Length = Annotated[int, Field(ge=1, le=250)]
Share = Annotated[float, Field(ge=0, lt=1)]
Seconds = Annotated[Number, Field(gt=0)]
TermKind = Literal[
    "joint_position",
    "joint_velocity",
    "angular_velocity",
    "linear_velocity",
    "gravity",
    "velocity_command",
    "unknown",
]

_SOURCES = "previous_action, gait_phase, constant, step, output:NAME, network:FILE or term:NAME"
# The keys of a term that only some sources have, and those that a source cannot do without.
_KEYS_OF = {
    None: ("quaternion",),
    "gait_phase": ("period", "start", "min_command"),
    "constant": ("value",),
    "output": ("value",),
    "network": ("inputs", "input_history"),
}
_REQUIRED = {"gait_phase": "period", "constant": "value", "network": "inputs"}
_SOURCE_SIZES = {"gait_phase": 2, "step": 1}

_EXPECTED = {
    **dict.fromkeys(
        ["scale", "safe", "low", "high", "mean", "var", "std", "value", "fill", "target"],
        "a number or a list of numbers",
    ),
    "low_pass": "a number from 0 to below 1, or a list of those",
    **dict.fromkeys(["range", "clip", "raw_clip", "limit"], "[low, high] or a list of such pairs"),
    "offset": 'a number, a list of numbers, or for a term "action"',
    "kind": f"one of {', '.join(get_args(ActionKind))}, or a list of those",
    "names": 'a list of names, or for a term "action"',
}


class SpecTable(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        lowered = {key.lower(): value for key, value in table.items()}
        if len(lowered) != len(table):
            raise ValueError("a key is given twice, in two spellings")
        is_closed = cls.model_config["extra"] == "forbid"
        for key in (key for key in lowered if is_closed and key not in cls.model_fields):
            raise ValueError(f"there is no key {key!r}.{did_you_mean(key, cls.model_fields)}")
        return lowered


class Action(SpecTable):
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
    low_pass: Share | list[Share] = 0

    @property
    def rescales(self) -> bool:
        return self.scale is not None or self.offset is not None

    def raw_limits(self, size: int) -> Bounds:
        return limits(self.raw_clip, size, "the action's raw_clip")


class Hold(SpecTable):
    names: Annotated[list[Name], Field(min_length=1)]
    target: Numbers
    extras: dict[Name, Numbers] = {}


class HistorySpec(SpecTable):
    layout: Literal["by_term", "by_frame"]
    fill: Literal["first", "zeros"]
    length: Length | None = None
    order: Literal["oldest_first", "newest_first"] | None = None
    ages: Annotated[list[Annotated[int, Field(ge=0, lt=250)]], Field(max_length=250)] | None = None

    @model_validator(mode="after")
    def _says_which_frames(self) -> Self:
        if any(bool(self.ages) == bool(each) for each in (self.length, self.order)):
            raise ValueError("give both length and order, or else ages")
        return self


class Term(SpecTable):
    name: Name
    names: list[Name] | Literal["action"] | None = None
    size: Annotated[int, Field(ge=1, le=_core.max_elements)] | None = None
    scale: Numbers = 1
    offset: Numbers | Literal["action"] = 0
    clip: Pairs | None = None
    range: Pairs | None = None
    history: Annotated[int, Field(ge=0, le=250)] | None = None
    fill: Numbers | None = None
    input: Name | None = None
    kind: TermKind | None = None
    quaternion: Literal["wxyz", "xyzw"] | None = None
    limit: Pairs | None = None
    max_tilt: Annotated[float, Field(gt=0)] | None = None
    frozen_after: Annotated[float, Field(gt=0)] | None = None
    source: str | None = None
    period: Seconds | None = None
    start: Number = 0
    min_command: Annotated[Number, Field(ge=0, le=1e9)] = 0
    value: Numbers | None = None
    inputs: Annotated[list[Name], Field(min_length=1)] | None = None
    input_history: Length = 1

    @model_validator(mode="after")
    def _fits_its_source(self) -> Self:
        form = r"previous_action|gait_phase|constant|step|(output|network|term):.+"
        if self.source is not None and not re.fullmatch(form, self.source):
            raise ValueError(f"a source is {_SOURCES}, and not {self.source!r}")
        kind, given = self.source_kind, self.model_fields_set
        special = {key for keys in _KEYS_OF.values() for key in keys}
        for key in sorted((given & special).difference(_KEYS_OF.get(kind, ()))):
            takers = [str(each or "none") for each, keys in _KEYS_OF.items() if key in keys]
            raise ValueError(f"{key} is for a term whose source is {' or '.join(takers)}")
        if kind in _REQUIRED and _REQUIRED[kind] not in given:
            raise ValueError(f"the source {kind} needs `{_REQUIRED[kind]}`")
        if self.quaternion and self.kind not in (None, "gravity"):
            raise ValueError('a quaternion becomes gravity, so it needs kind = "gravity"')
        if self.quaternion and (self.size or 4, len(self.names or "wxyz")) != (4, 4):
            raise ValueError("a quaternion has 4 elements. Leave out its size and names")
        return self

    @property
    def source_kind(self) -> str | None:
        return self.source and self.source.partition(":")[0]

    @property
    def source_name(self) -> str:
        """What follows the colon."""
        return (self.source or "").partition(":")[2]

    def sizes(self, actions: int) -> set[int]:
        """Each that its keys give its value."""
        if self.quaternion:
            return {3}
        like_action = self.source == "previous_action" or "action" in (self.names, self.offset)
        sizes = {
            self.size,
            actions if like_action else None,
            _SOURCE_SIZES.get(self.source or ""),
            *(len(each) for each in (self.names, self.value) if isinstance(each, list)),
        }
        usual = {3} if self.kind and not fits(self.kind, 1) else set()
        return {size for size in sizes if size is not None} or usual


class NormalizerSpec(SpecTable):
    formula: Literal["sb3", "rl_games", "rsl_rl", "skrl", "standard", "none"]
    file: str | None = None
    mean: list[Number] | None = None
    var: list[Number] | None = None
    std: list[Number] | None = None
    epsilon: Annotated[Number, Field(ge=0)] | None = None
    clip: Annotated[float, Field(gt=0)] | None = None


class Spec(SpecTable):
    period: Seconds | None = None
    action: Action = Action()
    hold: Hold | None = None
    history: HistorySpec | None = None
    observation: list[Term] = []
    normalizer: NormalizerSpec | None = None

    @model_validator(mode="after")
    def _history_is_whole(self) -> Self:
        if self.history and not self.observation:
            raise ValueError("[history] needs the [[observation]] terms that it stacks")
        for term in self.observation:
            length = max(term.history or 1, term.input_history)
            if length > 1 and not (self.history and self.history.order):
                raise ValueError(
                    f"{term.name!r} has a history, so [history] must give length, layout, order "
                    "and fill"
                )
        return self

    @property
    def changes_values(self) -> bool:
        action = self.action
        parts = action.rescales, action.raw_clip, np.any(action.low_pass), self.hold
        return any(parts) or bool(self.observation)

    @property
    def longest_history(self) -> int:
        """In steps."""
        lengths = [max(term.history or 1, term.input_history) for term in self.observation]
        if history := self.history:
            lengths.append(history.length or max(history.ages or [0]) + 1)
        return max(lengths, default=1)

    def term_sizes(self) -> dict[str, int]:
        """What each term, or each named input, has of the network's input, if the spec tells."""
        action, history = self.action, self.history
        lists = [each for each in (action.names, action.offset) if isinstance(each, list)]
        frames = (history.length or len(history.ages or ())) if history else 1
        sizes: Counter[str] = Counter()
        for term in (term for term in self.observation if term.history != 0):
            if not (size := max(term.sizes(len(lists[0]) if lists else 0), default=0)):
                return {}
            sizes[term.input or term.name] += size * (term.history or frames)
        return sizes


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


def checked_spec(table: dict[str, Any], origin: object) -> Spec:
    try:
        return Spec.model_validate(table)
    except ValidationError as error:
        raise UsageError(f"{origin}: {_describe(error.errors()[0], table)}") from None


def read_spec(path: Path) -> Spec:
    if not (table := read_toml(path)):
        raise UsageError(f"{path} is empty")
    return checked_spec(table, path)
