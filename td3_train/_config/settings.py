"""From a preset, a TOML file and single settings to one Config."""

import os
import tomllib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import ValidationError

from td3_serve._shared.errors import UsageError, did_you_mean, listing
from td3_train._config import version1
from td3_train._config.presets import LEARNING_STARTS_IN_BATCHES, PRESETS
from td3_train._config.schema import (
    AUTOMATIC,
    DESCRIPTIVE,
    FIXED_AT_START,
    Config,
    cloning_weight,
    critics_alone,
    keeps_successors,
    planned_updates,
    warmup,
    without_effect,
)
from td3_train._config.toml_file import read_toml
from td3_train._envs.make import absolute_name
from td3_train._errors import newer_format
from td3_train._run.checkpoint import read_header
from td3_train._run.folder import CONFIG, LATEST

Settings = dict[str, Any]
PathLike = str | os.PathLike[str]

FORMAT_VERSION = 1

# Every run writes these, and people do not write them all.
_MARKS_OF_A_WHOLE_CONFIG = {"preset", "worker_steps", "ou_dt", "optimistic_reset", "critic_init"}
# Unless they are given, these follow from other settings when a run starts.
_DERIVED = ("actor_starts", "lr_decay_updates", "learning_starts", "warmup_steps")
# What other libraries call a setting, where spelling alone would not lead to ours.
_KNOWN_AS = {
    "lr": "'actor_lr' and 'critic_lr'",
    "learning_rate": "'actor_lr' and 'critic_lr'",
    "discount": "'gamma'",
    "policy_noise": "'target_noise'",
    "policy_freq": "'policy_delay'",
    "gradient_steps": "'updates_per_step'",
    "total_timesteps": "'steps'",
    "net_arch": "'actor_hidden' and 'critic_hidden'",
    "hidden": "'actor_hidden' and 'critic_hidden'",
    "activation": "'actor_activation' and 'critic_activation'",
}


def known_name(key: str) -> str:
    name = key.strip().lower().replace("-", "_")
    if name in Config.model_fields:
        return name
    hint = (
        f" Use {_KNOWN_AS[name]}." if name in _KNOWN_AS else did_you_mean(name, Config.model_fields)
    )
    raise UsageError(f"there is no setting {key!r}.{hint}")


def merge(*layers: Mapping[str, Any]) -> Settings:
    """Later layers win; `env_kwargs` are merged key by key."""
    merged: Settings = {}
    for layer in layers:
        for key, value in layer.items():
            name = known_name(key)
            if isinstance(value, Mapping) and isinstance(merged.get(name), Mapping):
                value = {**merged[name], **value}
            merged[name] = value
    return merged


def read_settings(path: Path) -> Settings:
    return _as_it_was_meant(_read_as_written(path))


def _read_as_written(path: Path) -> Settings:
    """A file without a `format_version` has version 1, so that version is never written."""
    table = read_toml(path)
    version = table.pop("format_version", FORMAT_VERSION)
    if type(version) is not int or version < 1:
        raise UsageError(f"{path}: format_version is a whole number from 1 up, not {version!r}")
    if version > FORMAT_VERSION:
        raise UsageError(newer_format(path, "settings", version, FORMAT_VERSION))
    try:
        settings = merge(table)
    except UsageError as error:
        if path.name == CONFIG and path.with_name(LATEST).is_file():
            read_header(path.with_name(LATEST))  # it tells a newer td3's setting from a misspelling
        raise UsageError(f"{path}: {error}") from None
    if len(settings) != len(table):
        raise UsageError(f"{path} gives a setting twice, in two spellings")
    return settings


def is_whole(settings: Settings) -> bool:
    return settings.keys() >= _MARKS_OF_A_WHOLE_CONFIG


def _is_of_the_first_release(settings: Settings) -> bool:
    return is_whole(settings) and "critic_atoms" not in settings


def _as_it_was_meant(settings: Settings) -> Settings:
    """So that the first release's `strong` is the recipe of its time, and no mixture."""
    return version1.LATER | settings if _is_of_the_first_release(settings) else settings


def _for_a_start(config: Config) -> Settings:
    """What follows from `init` or `offline`, unless it is given."""
    return {
        # It keeps the values of actions that the data lacks from running away.
        "critic_layer_norm": not config.batch_norm,
        "bc_weight": cloning_weight(config),
        # Steps are dear then, so each is used more often, and an old one no less than a new one.
        "updates_per_step": max(config.updates_per_step, 1 / 8),
        "recency": 0.0,
    }


def _for_another_run(settings: Settings, changes: Settings) -> Settings:
    """A run's whole config loses what it had derived, which then follows the new run's steps."""
    if not is_whole(settings) or _is_of_the_first_release(settings):
        return _as_it_was_meant(settings)
    is_other_start = changes.keys() & {"init", "offline"}
    for name in (*_DERIVED, *(_for_a_start(Config()) if is_other_start else ())):
        rest = {key: value for key, value in settings.items() if key != name}
        with suppress(UsageError):  # other settings may yet put it right
            settings = rest if getattr(resolve(rest), name) == settings.get(name) else settings
    return settings


def gather(
    file: PathLike | None, settings: Mapping[str, Any], preset: str | None, env: str | None
) -> Settings:
    """All that a call of `train` or `sweep` gives, with the env's name as it works anywhere."""
    named = {name: value for name, value in (("preset", preset), ("env", env)) if value is not None}
    given = merge(settings, named)
    if file:
        given = merge(_for_another_run(_read_as_written(Path(file)), given), given)
    if isinstance(given.get("env"), str):
        given["env"] = absolute_name(given["env"])
    if given.get("init") and isinstance(given["init"], str | os.PathLike):
        given["init"] = os.path.abspath(given["init"])
    return given


def as_paths(given: PathLike | Iterable[PathLike] | None) -> list[Path]:
    return [Path(given)] if isinstance(given, str | os.PathLike) else list(map(Path, given or ()))


def as_layer(key: str, value: Any) -> Settings:
    """For `merge`. The key may be `env_kwargs.KEY`."""
    name, _, inner = key.partition(".")
    return {name: {inner.strip(): value} if inner else value}


def parse_value(text: str) -> Any:
    word = text.strip().lower()
    if word in ("none", "null"):
        return None
    try:
        return tomllib.loads(f"value = {word if word in ('true', 'false') else text}")["value"]
    except tomllib.TOMLDecodeError:
        return text.strip()


def parse_assignments(assignments: Iterable[str]) -> Settings:
    """`KEY=VALUE` texts. A value is TOML, or else plain text; `env_kwargs.KEY` reaches the env."""
    layers = []
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise UsageError(f"--set takes KEY=VALUE, not {assignment!r}")
        layers.append(as_layer(key, parse_value(text)))
    return merge(*layers)


def validate(settings: Mapping[str, Any]) -> Config:
    try:
        return Config(**settings)
    except ValidationError as error:
        problem = error.errors()[0]
        reason = problem["msg"].removeprefix("Value error, ")
        if not problem["loc"]:
            raise UsageError(reason) from None
        name = str(problem["loc"][0])
        if name == "device":
            reason = "it should be 'auto', 'cpu', 'cuda' or 'cuda:N'"
        if Config.model_fields[name].default == "auto" and len(error.errors()) > 1:
            reason += ", or 'auto'"
        reason = reason.replace("Input should", "it should")
        raise UsageError(f"{name} cannot be {settings[name]!r}: {reason}") from None


def _expect_effect(config: Config, given: Iterable[str]) -> None:
    reasons = without_effect(config)
    for name in filter(reasons.__contains__, given):
        raise UsageError(reasons[name])


def resolve(settings: Mapping[str, Any], stored_preset: Settings | None = None) -> Config:
    """A new run's config: the preset that `settings` name, or one as stored; then the rest."""
    settings = merge(settings)
    preset = str(settings.get("preset", "td3")).strip().lower()
    if preset not in PRESETS:
        raise UsageError(
            f"there is no preset {preset!r}; there are {listing(PRESETS)}."
            + did_you_mean(preset, PRESETS)
        )
    base = stored_preset or PRESETS[preset]
    config = validate(merge(base, settings, {"preset": preset}))
    given = [name for name in settings if getattr(config, name) is not None]
    if is_whole(settings):  # it also lists what nobody chose
        usual = Config().model_dump()
        given = [n for n in given if getattr(config, n) not in (usual[n], base.get(n))]
    _expect_effect(config, given)
    if config.init or config.offline:
        implied = _for_a_start(config).items()
        unset = {
            n: value for n, value in implied if n not in settings or getattr(config, n) is None
        }
        config = config.model_copy(update=unset)
    # Settled now, so that resuming with more steps does not start the warm-up again.
    settled = {"warmup_steps": warmup(config)}
    if config.learning_starts is None and preset in LEARNING_STARTS_IN_BATCHES:
        settled["learning_starts"] = LEARNING_STARTS_IN_BATCHES[preset] * config.batch_size
    config = config.model_copy(update=settled)
    if config.init:
        config = config.model_copy(update={"actor_starts": critics_alone(config)})
    return _with_schedule(config)


def _with_schedule(config: Config) -> Config:
    """Settled too, so that more steps do not raise the learning rates again."""
    updates = config.lr_decay_updates or planned_updates(config)
    return config.model_copy(
        update={"lr_decay_updates": None if config.final_lr_share == 1 else updates}
    )


def amend(config: Config, settings: Mapping[str, Any]) -> Config:
    """A resumed run's config."""
    amended = validate(merge(config.model_dump(), settings))
    for name in sorted(FIXED_AT_START):
        before, after = getattr(config, name), getattr(amended, name)
        if before != after and not (name == "preset" and after.lower() == before):
            raise UsageError(
                f"{name} was {before!r} when the run started, and cannot become {after!r}. "
                "Leave it as it was, or start a new run"
            )
    if keeps_successors(config) != keeps_successors(amended):
        raise UsageError(
            "with an n_step above 1, action_smoothness shapes the buffer, so a resumed run can "
            "change it but not switch it on or off"
        )
    for name in sorted(DESCRIPTIVE - {"safe_action"}):
        if getattr(config, name) is not None and getattr(amended, name) is None:
            raise UsageError(
                f"{name} has replaced the env's own, which the run lacks. Give a value"
            )
    _expect_effect(amended, (n for n, value in amended if value not in (None, getattr(config, n))))
    return _with_schedule(amended.model_copy(update={"preset": config.preset}))


def to_toml(config: Config) -> str:
    """TOML has no null, so what is unset is "auto" or left out; the checkpoint has it all."""
    settings = config.model_dump()
    settings |= {name: "auto" for name in AUTOMATIC if settings[name] is None}
    if config.lr_decay_updates == planned_updates(config):  # so it follows the steps in a copy
        del settings["lr_decay_updates"]

    def without_none(value: Any) -> Any:
        if isinstance(value, dict):
            return {k: without_none(v) for k, v in value.items() if v is not None}
        return value

    try:
        return tomli_w.dumps(without_none(settings))
    except TypeError:
        raise UsageError("a list in env_kwargs cannot hold None, since TOML has no null") from None
