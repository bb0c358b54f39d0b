"""The inference server. It keeps nothing between requests: clients hold their policy's memory."""

from td3_serve._protocol.limits import Limits
from td3_serve.server._server import Server

__all__ = ["Limits", "Server"]
