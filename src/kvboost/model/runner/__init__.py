"""Runners, which execute a step: the batched one and the Hugging Face fallback."""
