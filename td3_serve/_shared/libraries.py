"""Libraries that a robot's install may lack."""

import importlib
import shlex
from collections.abc import Sequence

from td3_serve._shared.errors import PolicyError

_PACKAGES = {"yaml": "pyyaml"}


def install_advice(module: str, requirements: Sequence[str]) -> str:
    """The one message for a package that is missing."""
    note = " (without a GPU, get a CPU build of torch first, to save several GB)"
    note *= any(each.startswith("torch") for each in requirements)
    command = shlex.join(["pip", "install", *requirements])
    return f"this needs {module}, which is not installed{note}: {command}"


def require(*libraries: str) -> None:
    """Names all that are missing, so that one install is enough."""
    missing = {}
    for library in libraries:
        try:
            importlib.import_module(library)
        except ModuleNotFoundError as error:
            missing[library] = (error.name or library).partition(".")[0]
        except ImportError as error:  # such as a build for CUDA without CUDA's libraries
            raise PolicyError(f"{library} is installed, but cannot be loaded: {error}") from None
    for module in missing.values():
        raise PolicyError(install_advice(module, [_PACKAGES.get(each, each) for each in missing]))
