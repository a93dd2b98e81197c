"""Many servers behind one address, on Ray Serve, which starts, watches and scales them."""

from kvboost.cluster.app import application, serve_locally

__all__ = ["application", "serve_locally"]
