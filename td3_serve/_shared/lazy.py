"""Names that a package imports when they are first used."""

import importlib
import sys
from collections.abc import Callable


def lazily(
    package: str, homes: dict[str, list[str]]
) -> tuple[Callable[[str], object], Callable[[], list[str]]]:
    """Its `__getattr__` and `__dir__`. `homes` has the names that each of its modules gives."""
    home_of = {name: f"{package}.{module}" for module, names in homes.items() for name in names}
    members = vars(sys.modules[package])

    def get(name: str) -> object:
        if name not in home_of:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        members[name] = getattr(importlib.import_module(home_of[name]), name)
        return members[name]

    return get, lambda: sorted({*members, *home_of})
