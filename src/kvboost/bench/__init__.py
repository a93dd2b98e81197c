"""Measures the engine: its speed against its peers, and what moved text costs in quality."""
