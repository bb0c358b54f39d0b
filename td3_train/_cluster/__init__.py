"""Work on Ray. The modules in here import it, so call `require_ray` first."""

import importlib

from td3_serve._errors import UsageError


def require_ray(purpose: str) -> None:
    try:
        importlib.import_module("ray")
    except ImportError as error:
        raise UsageError(
            f"{purpose} needs Ray, which does not load ({error}). Install td3's extra: "
            'pip install ".[ray]" in its clone, or pip install ray'
        ) from None
