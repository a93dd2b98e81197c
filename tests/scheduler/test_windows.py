"""Scheduling for a model with sliding windows, whose old tokens can be trimmed."""

import random

import numpy as np
import pytest

from kvboost.cache.retention import Retention
from kvboost.cache.spec import AttentionSpec, KVCacheSpec
from kvboost.engine.request import Task
from kvboost.options import Generation
from tests.scheduler.harness import Harness, expected_output, text

WINDOW = 20


def windowed(slots, sliding=3, full=1, **options):
    """With the default layers, a trimmed token takes a quarter of a slot."""
    layers = [AttentionSpec(1, 1, np.dtype("f2"), x) for x in [WINDOW] * sliding + [None] * full]
    return Harness(slots, spec=KVCacheSpec(tuple(layers)), **options)


def reused(harness, prompt, max_tokens=1, mode="prefix_cache"):
    sequence = harness.add(prompt, max_tokens, mode=mode)
    harness.run()
    assert sequence.output.token_ids == expected_output(prompt, max_tokens)
    return sum(span.end - span.start for span in sequence.output.spans if span.kind != "new")


def test_nothing_is_trimmed_while_everything_fits():
    harness, prompt = windowed(1000), text(0, 900)
    reused(harness, prompt, 50)
    assert harness.run()["cached_slots"] == 949
    assert reused(harness, prompt[:400] + text(1, 5)) == 400


def test_a_sequence_may_be_as_long_as_its_full_layers_and_one_window_allow():
    harness = windowed(200)
    longest = harness.windows.costs.longest_sequence(200)
    assert longest == 4 * 200 - 3 * (WINDOW + 32)
    reused(harness, text(0, longest - 99), 100)
    too_long = harness.add(text(1, longest + 1))
    harness.run()
    assert "tokens of KV" in str(too_long.output.error)


def test_a_long_conversation_goes_on_from_its_last_prompt_and_spares_other_texts():
    harness, other, prompt = windowed(2000, max_step_tokens=128), text(1, 200), text(0, 2400)
    harness.warm(other)
    reused(harness, prompt, 300)
    assert reused(harness, prompt[:-200] + text(2, 5)) == 2200
    assert reused(harness, other + text(3, 5)) == 200
    assert harness.run()["evictions"] == 0


def test_a_fork_in_trimmed_text_is_prefilled_again_once():
    harness, prompt = windowed(2000), text(0, 2400)
    reused(harness, prompt)
    assert reused(harness, prompt[:300] + text(1, 5), mode="chunk_kv_reuse") == 0
    assert reused(harness, prompt[:290] + text(2, 5)) == 290


def test_only_whole_tokens_are_moved():
    harness, prompt = windowed(2000), text(0, 2400)
    reused(harness, prompt)
    assert reused(harness, text(1, 5) + prompt[100:400], mode="chunk_kv_reuse") == 0
    assert reused(harness, text(2, 5) + prompt[-200:], mode="chunk_kv_reuse") == 200


def test_two_long_sequences_run_together():
    harness, prompts = windowed(800), [text(number, 900) for number in range(2)]
    sequences = [harness.add(prompt, 60) for prompt in prompts]
    assert harness.run()["pauses"] == 0
    assert [1, 1] in harness.rows()
    for prompt, sequence in zip(prompts, sequences, strict=True):
        assert sequence.output.token_ids == expected_output(prompt, 60)


def test_sequences_that_fit_whole_queue_as_in_any_pool_and_keep_their_shared_prefix():
    rows = []
    for harness in windowed(2000), Harness(2000):
        harness.warm(system := text(0, 1500))
        for number in range(1, 13):
            harness.add(system + text(number, 200), 20, mode="prefix_cache")
        harness.run()
        rows.append(harness.rows())
    assert rows[0] == rows[1]


def test_a_prompt_can_fork_at_the_end_of_the_kept_tokens():
    harness, prompt = windowed(2000), text(0, 2500)
    harness.add(prompt, generation=Generation(keep_tokens=500))
    harness.run()
    assert reused(harness, prompt[:500] + text(1, 5)) == 500


def test_pinned_text_is_made_whole_and_stays_so():
    harness, prompt = windowed(2000), text(0, 2400)
    reused(harness, prompt)
    harness.warm(prompt[:500], retention=Retention(pin=True))
    reused(harness, prompt + text(1, 1500))
    assert reused(harness, prompt[:100] + text(2, 5)) == 100


@pytest.mark.parametrize("seed", range(16))
def test_random_traffic_sees_the_right_kv_within_the_budget(seed):
    chance, slots = random.Random(seed), 300 + 40 * seed
    layers = chance.choice([(3, 1), (1, 1), (30, 1), (1, 0)])
    options = {"max_step_tokens": chance.choice([7, 64, 512]), "drafts": seed % 2}
    harness = windowed(slots, *layers, **options)
    windows, pieces = harness.windows, [text(n, chance.randrange(30, 200)) for n in range(6)]
    longest = min(2000, windows.costs.longest_sequence(slots - 40))
    harness.warm(pieces[0][:40], retention=Retention(pin=True))
    said, sequences = [pieces[0]], []
    for _ in range(30):
        earlier = chance.choice(said[-4:])
        more = [token for piece in chance.sample(pieces, chance.randint(1, 3)) for token in piece]
        prompt = chance.choice([earlier, earlier[: chance.randint(0, len(earlier))], []]) + more
        prompt, count = prompt[: longest - 150], chance.choice([1, 5, 150])
        said.append(prompt + expected_output(prompt, count))
        if chance.random() < 0.1:
            harness.add(prompt, 0, Task.PREFILL_ONLY, "prefix_cache")
        sequences.append((harness.add(prompt, count), said[-1][len(prompt) :]))
        if chance.random() < 0.1:
            harness.scheduler.abort(sequences.pop()[0])
        for _ in range(chance.randrange(60)):
            harness.step()
            touched = sum(x.touched * x.slot_bytes for x in (windows.unwindowed, windows.windowed))
            assert touched <= slots * windows.costs.whole_bytes
    harness.run()
    for sequence, expected in sequences:
        assert (sequence.output.error, sequence.output.token_ids) == (None, expected)
    harness.scheduler.reset()
    assert harness.cache.num_free == slots
