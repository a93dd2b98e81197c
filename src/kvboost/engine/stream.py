"""The released import path of the streams, which are defined in `kvboost.api`."""

from kvboost.api import AsyncStream, Stream

__all__ = ["AsyncStream", "Stream"]
