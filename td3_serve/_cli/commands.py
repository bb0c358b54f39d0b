"""The commands that run a policy. Those that make one are a plug-in, from td3_train."""

from td3_serve._cli import policy, replay, ros, serve, sim
from td3_serve._cli.app import app

__all__ = ["app", "policy", "replay", "ros", "serve", "sim"]
