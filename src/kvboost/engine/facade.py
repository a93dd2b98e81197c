"""The released import path of `KVBoost`, which is defined in `kvboost.api`."""

from kvboost.api import KVBoost

__all__ = ["KVBoost"]
