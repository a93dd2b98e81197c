"""The tiers below the pool: host memory, a disk and a remote store."""
