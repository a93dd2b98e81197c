import json
from collections import Counter

import numpy as np

from kvboost.routing import Affinity, marks_of
from tests.models import text

IDLE = dict.fromkeys("abc", 0)


def marks(*texts):
    return marks_of(np.concatenate(texts))


def send(affinity, request_marks, running=IDLE, cache_tokens=10_000):
    affinity.sent(chosen := affinity.ranked(request_marks, running)[0], request_marks, cache_tokens)
    return chosen


def test_marks_depend_on_the_text_and_the_seed_but_not_the_position():
    data = bytes(text(0, 2000))
    assert set(marks(text(0, 500))) < set(marks(text(1, 77), text(0, 500)))
    assert set(marks_of(data, 1)) <= set(marks_of(b"ab" + data, 1))
    assert 15 < len(marks_of(data, 1)) == len(set(marks_of(data, 1)) - set(marks_of(data, 2)))
    assert marks_of(b"") == []


def test_a_request_goes_where_most_of_its_text_is():
    affinity = Affinity()
    homes = [send(affinity, marks(text(n, 500))) for n in range(3)]
    assert sorted(homes) == ["a", "b", "c"]
    for n in (2, 2, 0, 1):
        assert send(affinity, marks(text(9 + n, 30), text(n - 1, 100), text(n, 500))) == homes[n]
    assert affinity.ranked(marks(text(0, 500)), IDLE | {homes[0]: 9})[-1] == homes[0]
    assert homes[0] not in affinity.ranked(marks(text(0, 500)), dict.fromkeys(homes[1:], 0))


def test_one_popular_text_is_spread():
    affinity = Affinity()
    assert max(Counter(send(affinity, marks(text(0, 500))) for _ in range(600)).values()) < 250


def test_what_a_cache_cannot_hold_is_forgotten():
    affinity = Affinity()
    for n in range(2):
        affinity.sent("a", marks(text(n, 500)), 400)
    assert [affinity.ranked(marks(text(n, 500)), {"a": 1, "b": 0})[0] for n in range(2)] == [
        "b",
        "a",
    ]


def test_simulated_routing_beats_round_robin_with_an_even_load(kvboost):
    flags = "--traffic=bursty", "--requests=200", "--cache-tokens=4000", "--replicas=4", "--json"
    found = {x["policy"]: x for x in json.loads(kvboost("simulate", *flags)[1])["policies"]}
    assert found["text"]["found_ratio"] > 1.1 * found["round robin"]["found_ratio"]
    assert found["text"]["most_tokens"] < 1.25
