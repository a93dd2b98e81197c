"""The tiers below the pool: host memory, a disk and a remote store, and what moves between them."""

from kvboost.store.fetch import WORTH_A_LOAD, Fetch, Need
from kvboost.store.opening import check_tiers, open_store
from kvboost.store.shelf import Loaded
from kvboost.store.store import PRIVATE, Store
from kvboost.store.upkeep import Survey, survey

__all__ = [
    "PRIVATE",
    "WORTH_A_LOAD",
    "Fetch",
    "Loaded",
    "Need",
    "Store",
    "Survey",
    "check_tiers",
    "open_store",
    "survey",
]
