"""Puts the engine behind other libraries' APIs. This package holds no inference logic."""

from kvboost.integrations.drop_in import patch, unpatch

__all__ = ["patch", "unpatch"]
