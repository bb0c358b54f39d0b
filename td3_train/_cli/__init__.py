"""The commands that make a policy. Importing this adds them to td3_serve's."""

from td3_serve._cli.commands import app
from td3_train._cli import exporting, importing, results, training

__all__ = ["app", "exporting", "importing", "results", "training"]
