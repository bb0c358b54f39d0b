"""The commands that run a policy. td3_train._cli adds those that make one.

Each imports what it needs when it runs, so that `--help` stays quick.
"""

from td3_serve._cli import policy, replay, ros, serve
from td3_serve._cli.app import app

__all__ = ["app", "policy", "replay", "ros", "serve"]
