"""The pool in which all KV lives, once, and the reference counts of its slots."""

from kvboost.kv.memory import default_budget
from kvboost.kv.pool import Pool, Shape
from kvboost.kv.slots import Slots

__all__ = ["Pool", "Shape", "Slots", "default_budget"]
