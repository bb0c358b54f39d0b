"""A sweep's trials and what has come of them, as its folder keeps them in sweep.json."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import starmap
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, JsonValue, ValidationError

from td3_serve._shared.errors import UsageError, listing
from td3_serve._shared.files import write_atomically
from td3_train._config import version1
from td3_train._config.presets import PRESETS, longest_warmup
from td3_train._config.schema import BEFORE_THE_SETTING, INCIDENTAL, Config, first_update, warmup
from td3_train._config.settings import Settings, as_layer, merge, resolve, to_toml, validate
from td3_train._envs.make import short_name
from td3_train._errors import newer_content, newer_format
from td3_train._run.folder import SWEEP, holds_run
from td3_train._sweeps.variants import MOST_TRIALS

FORMAT_VERSION = 2
# With early stopping, the worse half of the settings stops at each of these shares of the learning.
_CUTS = (1 / 4, 1 / 2)


def as_text(value: Any) -> str:
    """As `--set` takes it."""
    if value is None:
        return "none"
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def label_of(variant: Settings) -> str:
    return " ".join(f"{name}={as_text(value)}" for name, value in variant.items()) or "as given"


def first_difference(before: Config, after: Config) -> str | None:
    """A setting by which `after` is no longer the same trial. It may have more steps."""
    free = INCIDENTAL | {"env", "steps", "workers"}
    if short_name(before.env or "") != short_name(after.env or ""):
        return "env"
    return next((n for n, value in before if n not in free and getattr(after, n) != value), None)


@dataclass(frozen=True)
class Trial:
    # Of its folder.
    name: str
    settings: Settings
    # Every setting, as its preset had them when the sweep began.
    preset: Settings


@dataclass(frozen=True)
class Candidate:
    """One of the settings that are compared, on every seed."""

    variant: Settings
    config: Config
    trials: list[Trial]
    # The steps at which it is ranked. The last is its end.
    milestones: list[int]


def begun(folder: Path, candidates: list[Candidate]) -> list[bool]:
    """By trial: whether it has a run."""
    return [holds_run(folder / trial.name) for each in candidates for trial in each.trials]


class Outcome(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    # The evaluation at each milestone that the trial has reached, and the best up to the last.
    returns: dict[int, float] = {}
    best_return: float | None = None
    error: str | None = None


class Record(BaseModel):
    model_config = ConfigDict(extra="forbid")

    format_version: int = FORMAT_VERSION
    # What all trials share. Its seed is the first.
    settings: dict[str, JsonValue]
    variants: Annotated[list[dict[str, JsonValue]], Field(min_length=1)]
    seeds: int
    stop_early: bool
    data: list[str]
    # Those in use, with the defaults written out, so that a later td3's do not change the sweep.
    presets: dict[str, dict[str, JsonValue]] = {}
    longest_warmups: dict[str, int] = {}
    # By variant, once the steps may have changed. Until then, they follow from the settings.
    warmups: list[int] = []
    lr_decays: list[int | None] = []
    outcomes: dict[str, Outcome] = {}

    @classmethod
    def read(cls, folder: Path) -> "Record":
        path = folder / SWEEP
        if not path.is_file():
            raise UsageError(
                f"{folder} holds no sweep. Give the folder that `td3 sweep --out` wrote"
            )
        try:
            document = json.loads(path.read_bytes())
            if (version := document["format_version"]) > FORMAT_VERSION:
                refusal = newer_format(path, "sweep", version, FORMAT_VERSION)
            elif unknown := _unknown_names(document):
                refusal = newer_content(path, listing(unknown))
            else:
                return cls.model_validate(_from_version_1(document) if version == 1 else document)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            cause = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
            refusal = (
                f"{path} is damaged ({cause}). Remove it, and give the sweep's command again "
                "without --resume: the runs in the folder are kept"
            )
        raise UsageError(refusal)

    def write(self, folder: Path) -> None:
        write_atomically(folder / SWEEP, self.model_dump_json(indent=1).encode() + b"\n")

    def candidates(self) -> list[Candidate]:
        """Refuses what any trial would refuse of its settings."""
        if not 1 <= self.seeds * len(self.variants) <= MOST_TRIALS:
            raise UsageError(
                f"{len(self.variants):,} settings on {self.seeds:,} seeds: a sweep has from 1 to "
                f"{MOST_TRIALS:,} trials"
            )
        settings = [merge(self.settings, *starmap(as_layer, v.items())) for v in self.variants]
        presets = list(map(self._preset, settings))
        for index, (own, preset) in enumerate(zip(settings, presets, strict=True)):
            own |= {n: v for n, v in self._schedule(index, own, preset) if own.get(n) is None}
        self._expect_comparable(configs := list(map(resolve, settings, presets)))
        learning_from = max(map(first_update, configs))
        cuts = _CUTS[: len(configs).bit_length() - 1] if self.stop_early else ()
        candidates = []
        for index, (variant, config) in enumerate(zip(self.variants, configs, strict=True)):
            words = re.sub(r"[^A-Za-z0-9_.=+]+", "-", label_of(variant) if variant else "")
            stem = f"{index:0{len(str(len(configs) - 1))}}-{words[:60]}".strip("-")
            seeds = range(config.seed, config.seed + self.seeds)
            own, preset = settings[index], presets[index]
            trials = [Trial(f"{stem}-seed{s}", own | {"seed": s}, preset) for s in seeds]
            start = min(learning_from, config.steps)
            milestones = [max(round(start + (config.steps - start) * cut), 1) for cut in (*cuts, 1)]
            candidates.append(Candidate(variant, config, trials, milestones))
        return candidates

    def _preset(self, settings: Settings) -> Settings:
        name = resolve({"preset": settings.get("preset", "td3")}).preset
        if name not in self.presets:
            self.presets[name] = Config(preset=name, **PRESETS[name]).model_dump(mode="json")
        self.longest_warmups.setdefault(name, longest_warmup(name))
        return Config().model_dump() | BEFORE_THE_SETTING | self.presets[name]

    def _schedule(self, index: int, own: Settings, preset: Settings) -> Iterator[tuple[str, int]]:
        """Of one variant. Neither more steps nor a later td3 may change it."""
        if index < len(self.warmups):
            yield "warmup_steps", self.warmups[index]
        else:
            longest = self.longest_warmups[preset["preset"]]
            yield "warmup_steps", warmup(validate(merge(preset, own)), longest)
        if index < len(self.lr_decays) and (updates := self.lr_decays[index]):
            yield "lr_decay_updates", updates

    def _expect_comparable(self, configs: list[Config]) -> None:
        labels = dict[str, str]()
        for config, label in zip(configs, map(label_of, self.variants), strict=True):
            if config.env is None:
                raise UsageError("name an env, as in `td3 sweep Pendulum-v1`")
            if not config.eval_episodes:
                raise UsageError("a sweep ranks by evaluation, so eval_episodes cannot be 0")
            to_toml(config)
            if (key := config.model_dump_json()) in labels:
                raise UsageError(f"{labels[key]} and {label} are the same. Leave one out")
            labels[key] = label


def _from_version_1(document: Any) -> Any:
    """Its trials go on by the settings that they began with."""
    data = [document["data"]] if document["data"] else []
    defaults = version1.DEFAULTS | version1.LATER
    return document | {
        "format_version": FORMAT_VERSION,
        "data": data,
        "presets": {n: defaults | own | {"preset": n} for n, own in version1.PRESETS.items()},
        "longest_warmups": dict.fromkeys(version1.PRESETS, version1.LONGEST_WARMUP),
    }


def _unknown_names(document: Any) -> list[str]:
    """The keys and settings in a sweep.json that this td3 would not have written."""
    layers = document["settings"], *document["variants"], *document.get("presets", {}).values()
    settings = {name.partition(".")[0] for layer in layers for name in layer}
    outcomes = {key for outcome in document.get("outcomes", {}).values() for key in outcome}
    return sorted(
        (document.keys() - Record.model_fields)
        | (settings - Config.model_fields.keys())
        | (outcomes - Outcome.model_fields.keys())
    )
