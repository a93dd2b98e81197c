"""Tensor parallelism: one worker process per device, holding the weights and KV of its heads.

The engine's process keeps the reference counts and makes every scheduling and sampling decision, so
the ranks cannot disagree.
"""

from kvboost.model.parallel.runner import ShardedRunner

__all__ = ["ShardedRunner"]
