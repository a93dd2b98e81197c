"""Benchmarks of the engine: its speed against peer engines, and the accuracy of moved text."""
