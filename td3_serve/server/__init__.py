"""The inference server. It keeps nothing between requests: clients hold their policy's memory."""

from td3_serve.server.tcp import Server

__all__ = ["Server"]
