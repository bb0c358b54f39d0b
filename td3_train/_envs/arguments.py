"""An env's keyword arguments in a policy file's `source`, which travels further than its run."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from td3_serve._shared.errors import UsageError, listing
from td3_train._envs.make import is_plain

_SECRET_WORDS = re.compile(
    r"pass(word|wd|phrase|code)|secret|credential|apikey"
    r"|\b(pass|pwd?|pin|otp|token|key|auth|licen[cs]e|user(name|id)?|login|account|e?mail)\b"
)


def names_a_secret(name: str) -> bool:
    """By its words, in snake_case or camelCase."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    return bool(_SECRET_WORDS.search(" ".join(words).lower()))


def _is_harmless(name: str, value: Any) -> bool:
    """Any string may be a secret. So may a number: `--set env_kwargs.pin=1234` gives one."""
    if isinstance(value, str) or names_a_secret(name):
        return False
    if isinstance(value, dict):
        return all(key.isidentifier() and _is_harmless(key, each) for key, each in value.items())
    return not isinstance(value, list) or all(_is_harmless(name, each) for each in value)


@dataclass(frozen=True)
class EnvArguments:
    values: Mapping[str, Any]
    # Those that training had too, and of which the file has only the names.
    left_out: Collection[str] = ()

    @classmethod
    def of(cls, source: Mapping[str, str]) -> "EnvArguments":
        try:
            values = json.loads(source.get("env_kwargs", "{}"))
            left_out = json.loads(source.get("env_kwargs_left_out", "[]"))
            return cls(dict(values.items()), list(map(str, left_out)))
        except (ValueError, TypeError, AttributeError, RecursionError):
            raise UsageError(
                "the policy's source.env_kwargs cannot be read. Export it again from its run"
            ) from None

    def entries(self) -> dict[str, str]:
        if not (self.values or self.left_out):
            return {}
        entries = {"env_kwargs": json.dumps(self.values, sort_keys=True)}
        if self.left_out:
            entries["env_kwargs_left_out"] = json.dumps(sorted(self.left_out))
        return entries

    def _only(self, names: Collection[str]) -> "EnvArguments":
        values = {name: self.values[name] for name in names}
        return EnvArguments(values, {*self.left_out, *self.values} - values.keys())

    def without_secrets(self, keep: Collection[str] = ()) -> "EnvArguments":
        """An argument stays or goes whole, as `--set` gives it."""
        return self._only([n for n, v in self.values.items() if n in keep or _is_harmless(n, v)])

    def completed_by(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """All that training had, or an error. A file may not name a path or a module to the env."""
        usable = self._only([name for name, value in self.values.items() if is_plain(value)])
        if lacking := sorted(set(usable.left_out) - given.keys()):
            flags = " ".join(f"--set env_kwargs.{name}=..." for name in lacking)
            raise UsageError(
                f"it was trained with the env_kwargs {listing(lacking)}, which may be secrets or "
                f"local paths, and so do not come from a policy file. Give {flags}"
            )
        return {**usable.values, **given}
