"""Finds out at load how a model is built, and verifies that KVBoost can run it."""
