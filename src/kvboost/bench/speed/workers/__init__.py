"""Scripts that run under a peer's own interpreter. None of them may import `kvboost`."""
