"""The index against brute force. A slot's number says which text and position it holds."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvboost import ChunkStrategy
from kvboost.cache.index import Chunker, ComputedKV, Index, Lineage
from kvboost.cache.index.anchors import MIN_MATCH_TOKENS, Anchors
from tests.models import text

NAMESPACE = b""


def store(
    index,
    tokens,
    number=0,
    *,
    namespace=NAMESPACE,
    exact=None,
    copied=(),
    repaired_prompt=0,
    offset=0,
):
    positions = np.arange(len(tokens))
    kv = ComputedKV(
        namespace,
        np.array(tokens, np.int32),
        100_000 * number + positions,
        len(tokens) if exact is None else exact,
        np.isin(positions, copied),
        Lineage.of(namespace, np.array(tokens[:repaired_prompt]), exact)
        if repaired_prompt
        else None,
        offset,
    )
    change = index.insert(kv)
    return change.added, change.released


def prefix(index, tokens, namespace=NAMESPACE):
    return index.exact_prefix(namespace, np.array(tokens, np.int32))


def moved(index, tokens, namespace=NAMESPACE):
    return index.moved_matches(namespace, np.array(tokens, np.int32), 0)


def shared(a, b):
    return max(n for n in range(min(len(a), len(b)) + 1) if a[:n] == b[:n])


def after_zero(tokens, end):
    return tokens[end - 1] % 16 == 0


strategies = st.sampled_from(ChunkStrategy)
texts = st.lists(st.sampled_from([0, 1, 256, 65_536]), min_size=1, max_size=14)


@given(st.integers(1, 5), strategies, st.lists(texts, max_size=12), texts)
def test_the_exact_prefix_ends_at_the_first_differing_token(size, strategy, stored, prompt):
    index = Index(Chunker(size, strategy, after_zero))
    for number, tokens in enumerate(stored):
        store(index, tokens, number)
    found = prefix(index, prompt)
    assert found.num_exact == len(found) == max((shared(prompt, t) for t in stored), default=0)
    for position, slot in enumerate(found.slots):
        number, place = divmod(slot, 100_000)
        assert place == position
        assert stored[number][: place + 1] == prompt[: place + 1]


def test_a_split_replaces_every_orphan_of_an_earlier_one():
    index, start = Index(Chunker(64, ChunkStrategy.ADAPTIVE)), text(0, 10)
    store(index, [*start, 1, 2, 3, 4])
    store(index, [*start, 9], 1)
    store(index, [*start, 1, 2, 7, 7], 2)
    index.remove(prefix(index, start).chunks[0])
    store(index, [*start, 1, 2], 3)
    store(index, [*start, 8], 4)
    assert sorted(item.tokens.tolist() for item in index) == [[1, 2], [8], [9], start]


cuts = st.tuples(st.integers(0, 2), st.integers(0, 150), st.integers(0, 120), st.integers(0, 9))


@given(st.sampled_from([1, 7, 16, 128]), strategies, st.lists(cuts, max_size=5), st.integers(0, 50))
def test_moved_text_is_found_at_any_offset(size, strategy, pieces, offset):
    index, stored = (
        Index(Chunker(size, strategy, after_zero)),
        [text(seed, 300) for seed in range(3)],
    )
    for number, tokens in enumerate(stored):
        store(index, tokens, number, offset=offset)
    prompt, findable = [], set()
    for number, start, length, gap in pieces:
        if length >= MIN_MATCH_TOKENS + 4:  # a neighbour may agree by chance on its first tokens
            findable |= set(range(len(prompt), len(prompt) + length))
        prompt += stored[number][start : start + length] + [1] * gap
    found = []
    for match in moved(index, prompt):
        number, place = divmod(int(match.slots[0]), 100_000)
        length = match.end - match.start
        assert match.slots.tolist() == list(range(match.slots[0], match.slots[0] + length))
        assert stored[number][place : place + length] == prompt[match.start : match.end]
        assert match.origin == offset + place
        found += range(match.start, match.end)
    assert found == sorted(set(found))
    assert findable <= set(found)


def test_a_match_that_covers_the_one_before_saves_a_seam():
    index, opening = Index(Chunker(128)), text(0, 40)
    for number in range(9):
        store(index, opening + text(number + 1, 60), number)
    (match,) = moved(index, [1, *opening, *text(5, 60)])
    assert (match.start, match.end) == (1, 101)


@pytest.mark.parametrize("run", [20, 30, 1000])
def test_matching_a_run_of_one_token_is_linear(run, monkeypatch):
    index, work, grow = Index(Chunker(128)), [], Anchors._extend
    store(index, [5] + [7] * run)

    def counted(*arguments):
        first, end, pieces = grow(*arguments)
        work.append(end - first + 1)
        return first, end, pieces

    monkeypatch.setattr(Anchors, "_extend", counted)
    found = sum(match.end - match.start for match in moved(index, [7] * 8000))
    assert 8000 <= sum(work) < 20 * 8000
    assert found > 7000 if run == 1000 else found <= 8000


def test_a_colliding_anchor_matches_nothing(monkeypatch):
    monkeypatch.setattr(
        "kvboost.cache.index.anchors.window_hashes",
        lambda t, _: np.zeros(max(0, len(t) - 11), np.uint64),
    )
    index = Index(Chunker(16))
    store(index, text(0, 200))
    assert moved(index, text(1, 200)) == []


def test_namespaces_share_nothing():
    index = Index(Chunker(16))
    store(index, text(0, 100), namespace=b"a")
    assert len(prefix(index, text(0, 100), b"a")) == 100
    assert len(prefix(index, text(0, 100), b"b")) == 0
    assert moved(index, text(0, 100), b"b") == []


def test_approximate_kv_serves_only_as_its_origin_allows():
    index, tokens = Index(Chunker(16)), text(0, 200)
    store(index, tokens, exact=20, copied=range(20, 120), repaired_prompt=150)

    def continued(prompt):
        return len(
            index.extend_prefix(NAMESPACE, np.array(prompt, np.int32), prefix(index, prompt))
        )

    assert len(prefix(index, tokens)) == 20
    assert continued([*tokens, 1, 2]) == 200
    assert continued([*tokens[:150], 1]) == 150
    assert continued([*tokens[:149], 1]) == 20  # another question
    assert [(m.start, m.end) for m in moved(index, tokens)] == [(0, 20), (120, 200)]


def test_a_longer_text_supersedes_a_partial_chunk():
    index = Index(Chunker(16))
    (_, partial), _ = store(index, text(0, 20))
    added, (released,) = store(index, text(0, 40))
    assert (len(added), released.tolist(), len(index)) == (2, partial.slots.tolist(), 3)
    assert store(index, text(0, 35)) == ([], [])


def test_copies_go_first_then_the_least_recent_text_from_its_end():
    index = Index(Chunker(16))
    used, _ = store(index, text(0, 32))
    old, _ = store(index, text(1, 32))
    index.record_hit(prefix(index, text(0, 32)).chunks)
    copies, _ = store(index, text(2, 32), exact=0, copied=range(32), repaired_prompt=32)
    for expected in [*copies[::-1], *old[::-1], *used[::-1]]:
        assert next(index.victims()) is expected
        index.remove(expected)
    anchors = index._anchors
    assert not any([anchors._tables, anchors._hashes, index._trie._children])
    assert not any([index._lineages._lineages, index._lineages._lengths])


def test_a_chunk_without_its_parent_can_still_be_moved_and_is_relinked():
    index, tokens = Index(Chunker(32)), text(0, 96)
    (first, *_), _ = store(index, tokens)
    index.remove(first)
    assert len(prefix(index, tokens)) == 0
    assert [(m.start, m.end) for m in moved(index, tokens)] == [(32, 96)]
    store(index, tokens[:32])
    assert len(prefix(index, tokens)) == 96


def test_a_lineage_with_a_hole_before_its_question_is_not_continued():
    index, tokens = Index(Chunker(16)), text(0, 200)
    added, _ = store(index, tokens, exact=0, copied=range(120), repaired_prompt=150)
    index.remove(added[6])
    assert (
        len(index.extend_prefix(NAMESPACE, np.array(tokens, np.int32), prefix(index, tokens))) == 0
    )


@pytest.mark.parametrize(
    ("strategy", "lengths"),
    [
        ("fixed", [32, 32, 6, 32, 6]),
        ("semantic", [20, 32, 18, 32, 18]),
        ("document", [70, 70]),
        ("adaptive", [32, 22, 6, 10, 22, 6]),
    ],
)
def test_each_strategy_cuts_where_it_says(strategy, lengths):
    index = Index(Chunker(32, ChunkStrategy(strategy), lambda tokens, end: end in (5, 20)))
    store(index, text(0, 70))
    store(index, text(0, 42) + [1] * 28)
    assert sorted(len(chunk.tokens) for chunk in index) == sorted(lengths)


forks = st.lists(
    st.tuples(st.integers(0, 60), st.integers(0, 2), st.integers(0, 40), st.integers(0, 9))
)


@given(strategies, forks)
def test_any_cutting_and_eviction_keeps_references_and_matches_right(strategy, steps):
    index, held, stored = Index(Chunker(24, strategy, after_zero)), Counter(), []
    for number, (shared_length, branch, length, evicted) in enumerate(steps):
        stored.append(tokens := [*text(0, shared_length), branch, *text(branch, length)])
        added, released = store(index, tokens, number)
        held.update(slot for chunk in added for slot in chunk.slots)
        held.subtract(slot for slots in released for slot in slots)
        assert len(prefix(index, tokens)) == len(tokens)
        for match in moved(index, [9, *tokens]):
            for place, slot in enumerate(match.slots):
                assert stored[slot // 100_000][slot % 100_000] == tokens[match.start + place - 1]
                assert slot % 100_000 == match.origin + place
        for chunk in list(index)[evicted:][:1]:
            index.remove(chunk)
            held.subtract(chunk.slots)
        assert held == Counter(slot for chunk in index for slot in chunk.slots)


def test_text_is_found_while_any_of_its_many_copies_remains():
    index, passage = Index(Chunker(64)), text(0, 56)
    tokens = [np.array([*[n] * 8, *passage], np.int32) for n in range(300, 600)]
    for item in tokens:
        index.insert(ComputedKV(b"", item, np.arange(64), 64, np.zeros(64, np.bool_)))
    for chunk in list(index):
        assert index.moved_matches(b"", np.array(passage), 0)
        index.remove(chunk)
    assert not index.moved_matches(b"", np.array(passage), 0)
