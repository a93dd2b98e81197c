"""The `KVBoost` facade, and the one step loop that joins the parts."""

from kvboost.engine.facade import KVBoost, driver_of
from kvboost.engine.stream import AsyncStream, Stream

__all__ = ["AsyncStream", "KVBoost", "Stream", "driver_of"]
