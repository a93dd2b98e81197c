import numpy as np
import pytest

from kvboost import Eviction
from kvboost.cache.index import Chunker, ComputedKV, Index, Lineage
from tests.models import text


def store(index, tokens, copied=0):
    tokens, positions = np.array(tokens, np.int32), np.arange(len(tokens))
    lineage = Lineage.of(b"", tokens, 0) if copied else None
    exact = 0 if copied else len(tokens)
    return index.insert(
        ComputedKV(b"", tokens, positions, exact, positions < copied, lineage)
    ).added


def evict(index):
    victims = index.victims()
    index.remove(chunk := next(victims))
    victims.close()
    return chunk


@pytest.mark.parametrize(("policy", "stays"), [("lru", 0), ("frequency", 5), ("auto", 5)])
def test_a_much_used_chunk_outlasts_newer_ones_but_not_for_ever(policy, stays):
    index = Index(Chunker(32), Eviction(policy))
    (used,) = store(index, text(0, 32))
    for _ in range(5):
        index.record_hit([used])
    evicted = []
    while used not in evicted:
        store(index, text(len(evicted) + 1, 32))
        evicted.append(evict(index))
    assert len(evicted) == stays + 1


def test_auto_keeps_what_is_expensive_to_recompute_once_it_has_been_used():
    index = Index(Chunker(64), Eviction.AUTO)
    *_, late = store(index, text(0, 640))
    (early,) = store(index, text(1, 64))
    index.record_hit([late])
    index.record_hit([early])
    assert list(index.victims())[-2:] == [early, late]


def test_auto_counts_a_move_by_the_share_that_moved_and_above_a_use_as_a_prefix():
    index = Index(Chunker(64), Eviction.AUTO)
    whole, half, prefix = (store(index, text(n, 64))[0] for n in range(3))
    index.record_hit([], [(whole, 0, 64), (half, 0, 32)])
    index.record_hit([prefix])
    assert list(index.victims()) == [prefix, half, whole]


def test_a_copy_goes_first_and_takes_no_original_with_it():
    index = Index(Chunker(64), Eviction.AUTO)
    (older,) = store(index, text(0, 64))
    copy, original = store(index, text(1, 64), copied=30)
    assert [evict(index) for _ in range(3)] == [copy, older, original]
    assert len(original.tokens) == 34


def test_auto_never_lets_a_prefix_go_before_the_text_that_needs_it():
    index = Index(Chunker(32), Eviction.AUTO)
    chunks = store(index, text(0, 128))
    index.record_hit([], [(chunks[2], 0, 32)])
    index.record_hit(chunks)
    assert [evict(index) for _ in chunks] == chunks[::-1]


def test_an_orphan_stays_only_if_it_can_still_be_moved():
    index = Index(Chunker(32), Eviction.AUTO)
    (older,) = store(index, text(0, 32))
    first, movable = store(index, text(1, 64))
    second, useless = store(index, text(2, 34))
    index.record_hit([], [(movable, 0, 32), (useless, 0, 2)])
    index.remove(first)
    index.remove(second)
    assert [evict(index) for _ in range(3)] == [useless, older, movable]


def test_chunks_that_are_skipped_keep_their_priority():
    index = Index(Chunker(32), Eviction.LRU)
    chunks = [store(index, text(n, 32))[0] for n in range(4)]
    index.pin(chunks[1])
    for chunk in index.victims():
        if chunk is chunks[2]:
            index.remove(chunk)
    assert list(index.victims()) == [chunks[0], chunks[3]]
