"""YAML as plain data, and its tables checked key by key."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import ConfigDict, Field, ValidationError

from td3_serve._shared.errors import UsageError
from td3_serve._shared.libraries import require
from td3_serve._shared.text import as_text
from td3_train._spec.schema import Number, SpecTable

require("yaml")
import yaml  # noqa: E402

_MOST_CHARACTERS = 1 << 18
# An alias repeats a list at no cost to the file.
LONGEST = Field(max_length=1000)

Numbers = Annotated[list[Number], LONGEST]
Indices = Annotated[list[Annotated[int, Field(ge=0, lt=1000)]], LONGEST]
Pair = tuple[float, float]
Positive = Annotated[Number, Field(gt=0)]


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        """The vendors' parsers differ in what they make of a repeated key, and of `<<`."""
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if key.tag != self.DEFAULT_SCALAR_TAG or not isinstance(key, yaml.ScalarNode):
                raise yaml.MarkedYAMLError(None, None, "a key is no plain name", key.start_mark)
            if key.value in seen:
                problem = f"the key {key.value!r} is given twice"
                raise yaml.MarkedYAMLError(None, None, problem, key.start_mark)
            seen.add(key.value)
        return super().construct_mapping(node, deep)


def _all_joints(loader: _Loader, node: Any) -> None:
    """Isaac Lab dumps `slice(None)` for them."""
    if any(end is not None for end in loader.construct_sequence(node)):
        problem = "a slice must be of all joints. Write a list"
        raise yaml.MarkedYAMLError(None, None, problem, node.start_mark)


def _tuple(loader: _Loader, node: Any) -> list[Any]:
    return loader.construct_sequence(node)


def _refuse(_: _Loader, tag: str, node: Any) -> None:
    problem = f"the tag {tag!r} is not data, and td3 runs no code from a config"
    raise yaml.MarkedYAMLError(None, None, problem, node.start_mark)


_Loader.add_constructor("tag:yaml.org,2002:python/object/apply:builtins.slice", _all_joints)
_Loader.add_constructor("tag:yaml.org,2002:python/tuple", _tuple)
_Loader.add_multi_constructor("", _refuse)


def read_yaml(path: Path) -> dict[str, Any]:
    with path.open("rb") as raw, as_text(raw) as file:
        text = file.read(_MOST_CHARACTERS + 1)
    if len(text) > _MOST_CHARACTERS:
        raise UsageError(f"{path} is larger than the limit of {_MOST_CHARACTERS} characters")
    try:
        config = yaml.load(text.rstrip("\0\x1a"), _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UsageError(f"{path}{line}: {error.problem}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not config or not isinstance(config, dict):
        raise UsageError(f"{path} has no keys, so it is no deploy config")
    return config


class VendorTable(SpecTable):
    """An unknown key is refused, since it may change the action."""

    # PyYAML takes 1e-3 for text, where the vendors' C++ reads a number.
    model_config = ConfigDict(strict=False, protected_namespaces=())

    @classmethod
    def of(cls, table: Any, place: str = "") -> Self:
        try:
            return cls.model_validate(table)
        except ValidationError as errors:
            error = errors.errors(include_input=False)[0]
        path = ".".join(map(str, [place, *error["loc"]])).strip(".")
        if error["type"] == "missing":
            raise UsageError(f"{path} is missing")
        if error["type"] == "value_error":
            raise UsageError(
                f"{path and path + ': '}{error['ctx']['error']} An unknown key may change the "
                "action. If this one does not, take it out of a copy"
            )
        raise UsageError(f"{path}: {error['msg'][0].lower()}{error['msg'][1:]}")

    def expect_lengths(self, size: int, *keys: str, place: str = "") -> None:
        for key in keys:
            if isinstance(value := getattr(self, key), list) and len(value) != size:
                raise UsageError(f"{place}{key} has {len(value)} entries instead of {size}")
