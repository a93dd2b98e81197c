"""Speculative decoding: proposing draft tokens, and deciding how many to verify."""
