"""The pool in which all KV lives, once; the reference counts of its slots; and KV as bytes."""

from kvboost.kv.codec import Codec
from kvboost.kv.memory import default_budget, free_host_memory, free_memory
from kvboost.kv.paging import Pager, Paging, least_kv_budget
from kvboost.kv.pool import Loss, Plain, Pool, Shape
from kvboost.kv.slots import Slots

__all__ = [
    "Codec",
    "Loss",
    "Pager",
    "Paging",
    "Plain",
    "Pool",
    "Shape",
    "Slots",
    "default_budget",
    "free_host_memory",
    "free_memory",
    "least_kv_budget",
]
