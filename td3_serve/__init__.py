"""Run a policy file in a control loop. Importing this needs only NumPy."""

import os

from td3_serve._core import Contract, Fault, Status, StepWarning, instruction_sets
from td3_serve.client import Client
from td3_serve.errors import FallbackWarning, PolicyError, StepError
from td3_serve.policy import Policy
from td3_serve.runner import Runner

# ONNX Runtime reads this when it is imported, which nothing above does.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__ = [
    "Client",
    "Contract",
    "FallbackWarning",
    "Fault",
    "Policy",
    "PolicyError",
    "Runner",
    "Status",
    "StepError",
    "StepWarning",
    "instruction_sets",
]
