"""What a back end makes of a file."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass

from td3_serve import _core
from td3_serve.errors import PolicyError
from td3_serve.observation import Floats

# Fills the actions and next states from the observations and states.
RunBatch = Callable[[Floats, Floats, Floats, Floats], None]


@dataclass(frozen=True)
class Loaded:
    backend: str
    core: _core.Policy
    # Only where one call on a whole batch beats a call per row.
    run_batch: RunBatch | None = None
    fallback_reason: str | None = None


def require(library: str) -> None:
    """A robot's install may lack the library of a back end."""
    try:
        importlib.import_module(library)
    except ImportError as error:
        raise PolicyError(f"this needs {library} ({error}): pip install {library}") from None
