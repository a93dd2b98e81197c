"""The modules that replace a model's own, so that it runs on KVBoost's kernels."""
