"""The `td3` command: td3_serve's commands, and those that make a policy."""

from td3_serve._cli import app
from td3_train._cli import exporting, importing, results, sim, training

__all__ = ["app", "exporting", "importing", "results", "sim", "training"]
