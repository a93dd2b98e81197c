from kvboost.bench.speed import roofline


def shorten_roofline(monkeypatch):
    """Measure the machine's peaks in milliseconds, since no test depends on their accuracy."""
    for name, value in {"BYTES": 1 << 22, "ROUNDS": 10_000, "TRIES": 2}.items():
        monkeypatch.setattr(roofline, name, value)
