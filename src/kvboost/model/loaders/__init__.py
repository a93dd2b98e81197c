"""Checkpoints that `transformers` does not read, or would expand."""
