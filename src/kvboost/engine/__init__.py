"""The step loop: a client takes requests, and the core runs what the scheduler plans."""

import kvboost


def __getattr__(name: str) -> object:
    # Released import paths. They are lazy so that the scheduler can be imported without torch.
    if name in ("AsyncStream", "KVBoost", "Stream"):
        return getattr(kvboost, name)
    raise AttributeError(f"module 'kvboost.engine' has no attribute {name!r}")
