"""The Python API: `KVBoost` and its streams."""

from kvboost.api.facade import KVBoost, client_of
from kvboost.api.streams import AsyncStream, Stream

__all__ = ["AsyncStream", "KVBoost", "Stream", "client_of"]
