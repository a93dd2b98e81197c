"""Replays traffic through the real index and eviction, with no model."""
