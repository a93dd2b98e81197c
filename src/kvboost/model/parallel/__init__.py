"""Tensor parallelism: a process for each device, each with its own heads' weights and KV.

The engine's own process keeps all the books and makes every choice, so the ranks cannot disagree.
"""

from kvboost.model.parallel.runner import ShardedRunner

__all__ = ["ShardedRunner"]
