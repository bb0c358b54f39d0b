"""Run a policy file in a control loop. It needs only NumPy, which loads with the first class."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from td3_serve import _core
from td3_serve._core import Contract, Fault, Status, StepWarning, instruction_sets
from td3_serve._shared import lazy as _lazy
from td3_serve._shared.errors import (
    FallbackWarning,
    PolicyError,
    RecordingError,
    StepError,
    Td3Error,
    UsageError,
)

if TYPE_CHECKING:
    from td3_serve._client import Client
    from td3_serve._recording.reader import Recording, read_recording
    from td3_serve._recording.recorder import Recorder
    from td3_serve._runtime.policy import Policy
    from td3_serve._runtime.runner import Counters, Runner
else:
    __getattr__, __dir__ = _lazy.lazily(
        __name__,
        {
            "_client": ["Client"],
            "_runtime.policy": ["Policy"],
            "_recording.recorder": ["Recorder"],
            "_recording.reader": ["Recording", "read_recording"],
            "_runtime.runner": ["Counters", "Runner"],
        },
    )

# ONNX Runtime reads this when it is imported, which nothing above does.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__ = [
    "Client",
    "Contract",
    "Counters",
    "FallbackWarning",
    "Fault",
    "Policy",
    "PolicyError",
    "Recorder",
    "Recording",
    "RecordingError",
    "Runner",
    "Status",
    "StepError",
    "StepWarning",
    "Td3Error",
    "UsageError",
    "cmake_dir",
    "instruction_sets",
    "read_recording",
]


def cmake_dir() -> Path:
    """The `td3_DIR` with which CMake finds the C and C++ library that this package ships."""
    return Path(_core.__file__).parent / "cpp" / "lib" / "cmake" / "td3"
