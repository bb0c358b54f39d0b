"""Libraries that a robot's install may lack."""

import importlib

from td3_serve._errors import PolicyError

_PACKAGES = {"yaml": "pyyaml"}


def require(*libraries: str) -> None:
    """Names all that are missing, so that one install is enough."""
    failures = {}
    for library in libraries:
        try:
            importlib.import_module(library)
        except ModuleNotFoundError as error:
            failures[library] = error
        except ImportError as error:  # such as a build for CUDA without CUDA's libraries
            raise PolicyError(f"{library} is installed, but cannot be loaded: {error}") from None
    for library, failure in failures.items():
        packages = " ".join(_PACKAGES.get(each, each) for each in failures)
        raise PolicyError(f"this needs {library} ({failure}): pip install {packages}")
