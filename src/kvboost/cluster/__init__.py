"""Serves several engine replicas behind one address. Ray Serve starts, monitors and scales them."""

from kvboost.cluster.app import application, serve_locally

__all__ = ["application", "serve_locally"]
