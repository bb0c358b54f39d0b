"""Brings a run's config.toml up to date, and leaves the user's comments and layout as they are."""

import re
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Any

import tomli_w

from td3_serve._shared.files import write_atomically
from td3_serve._shared.text import as_text
from td3_train._config.schema import Config
from td3_train._config.settings import merge, to_toml


def _parsed(text: str) -> dict[str, Any] | None:
    with suppress(tomllib.TOMLDecodeError):
        return tomllib.loads(text)
    return None


def _statements(text: str) -> tuple[list[str], str]:
    """Each whole assignment, comment or empty line before the first table; and the rest."""
    statements, begun = list[str](), ""
    lines = text.rstrip("\0\x1a").splitlines()
    for place, line in enumerate(lines):
        if not begun and line.lstrip().startswith("["):
            return statements, "\n".join(lines[place:]) + "\n"
        if _parsed(begun := f"{begun}{line}\n") is not None:
            statements.append(begun)
            begun = ""
    return statements, ""


def _comments(statement: str) -> list[str]:
    """A # begins one if the statement means the same without the rest of its line."""
    found, meaning, covered = [], _parsed(statement), 0
    for match in re.finditer(r"(?=(#.*))", statement):
        start, end = match.span(1)
        if start >= covered and _parsed(statement[:start] + statement[end:]) == meaning:
            found.append(match[1])
            covered = end
    return found


def _assignments(settings: dict[str, Any]) -> str:
    """A setting by term gets dotted keys, since a table would swallow the lines after it."""
    return "".join(
        "".join(f"{name}.{tomli_w.dumps({key: part})}" for key, part in value.items())
        if isinstance(value, dict)
        else tomli_w.dumps({name: value})
        for name, value in settings.items()
    )


def _env_tables(tables: str) -> str:
    """Of a setting by term, only the comments stay. It is written anew."""
    by_term = Config.model_fields.keys() - {"env_kwargs"}
    return "".join(
        "".join(f"{comment}\n" for comment in _comments(table))
        if by_term & {key.lower().replace("-", "_") for key in _parsed(table) or ()}
        else table
        for table in re.split(r"(?m)^(?=\s*\[)", tables)
    )


def write_config(path: Path, config: Config) -> None:
    text = to_toml(config)
    if path.is_file():
        with path.open("rb") as raw, as_text(raw, "surrogateescape") as file:
            statements, tables = _statements(file.read())
        wanted, kept = tomllib.loads(text), []
        for statement in statements:
            given = {n: v for n, v in (_parsed(statement) or {}).items() if n != "format_version"}
            for name, value in merge(given).items():
                new = {name: wanted.pop(name)} if name in wanted else {}
                if name != "env_kwargs" and new != {name: value}:  # those cannot change
                    statement = (
                        "  ".join([_assignments(new).strip(), *_comments(statement)]).strip() + "\n"
                    )
            kept.append(statement)
        added = _assignments(
            {name: value for name, value in wanted.items() if name != "env_kwargs"}
        )
        if not _parsed(rest := _env_tables(tables)):
            rest += tomli_w.dumps({n: wanted[n] for n in wanted.keys() & {"env_kwargs"}})
        # The comments just before a table are its own.
        end = max((i + 1 for i, each in enumerate(kept) if _parsed(each)), default=0)
        text = "".join([*kept[:end], added, *kept[end:], rest])
    write_atomically(path, text.encode(errors="surrogateescape"))
