"""The Python API: `KVBoost` and its streams."""

from kvboost.api.facade import KVBoost, client_of
from kvboost.api.streams import AsyncStream, Stream
from kvboost.engine.outputs import TokenDelta

__all__ = ["AsyncStream", "KVBoost", "Stream", "TokenDelta", "client_of"]
