"""Measures the engine: its speed against `transformers`, and what moved text costs in quality."""
