"""Replays traffic through the real index and eviction policy, without a model."""
