"""The KV cache: its memory pool, the index of what it holds, and the tiers below it."""
