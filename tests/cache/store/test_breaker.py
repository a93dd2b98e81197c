import time

from kvboost.cache.store import breaker


def test_an_open_breaker_spares_the_store_and_backs_off_longer_each_time(monkeypatch, caplog):
    now, circuit = [0], breaker.CircuitBreaker("the work", ["hunter2"])
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    tried = []
    for now[0] in range(100):
        if circuit.allows_calls:
            tried.append(now[0])
            with circuit.guard():
                raise OSError("no entry for hunter2\x1b[2J")
    assert tried == [0, 1, 3, 7, 15, 31, 61, 91]
    assert caplog.messages == [
        r"the work failed, so requests go on without it: 'OSError: no entry for ***\x1b[2J'"
    ]
