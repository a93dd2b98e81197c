"""Recurrent state in the pool and in the tiers, and moved text for hybrids."""

import itertools
import random

import numpy as np
import pytest
import torch

from kvboost import BudgetError, OptionError
from kvboost.cache.store import fetch
from kvboost.cache.store.record import read_header
from kvboost.model import ModelRunner
from scripts.small_models import small_model
from tests.models import EOS, assert_as_stock, assert_no_leak, text
from tests.servers import finish_fetching
from tests.tools import needs_transformers


@pytest.fixture(scope="module")
def model():
    needs_transformers("5.27", "hybrids on the kernels")
    hybrid = small_model("qwen3_5_text")
    hybrid.config.max_position_embeddings = 16_384
    for name, x in hybrid.named_parameters():
        x.sub_(5 * name.endswith("A_log"))  # so that the state lasts, and a wrong one shows
    return hybrid


@pytest.fixture
def with_states(serve):
    """Makes an engine with this many state slots."""
    size = serve().support.bytes_per_state
    return lambda count, **options: serve(max_cache_bytes=2 * count * size, **options)


def snapshots_in(folder):
    paths = {path: read_header(path.read_bytes()) for path in folder.rglob("*.kv")}
    return {header.position + 1: path for path, header in paths.items() if header.is_snapshot}


def test_snapshots_do_not_cut_a_prefill_into_steps(serve, steps):
    engine = serve()
    engine.generate([*text(0, 200), EOS, *text(1, 299)], 1)
    assert steps == [[500]]
    assert engine.cache_stats()["snapshots"] == len({128, 201, 256, 384, 499, 500})


def test_several_choices_prefill_once(serve, model):
    engine, prompt = serve(), text(0, 100)
    results = engine.generate_batch([prompt] * 4, 5)
    assert [result.cached_tokens for result in results] == [0, 99, 99, 99]
    for result in results:
        assert_as_stock(model, prompt, result)


@pytest.mark.parametrize("max_step_tokens", [8, 512])
def test_snapshots_thin_out_and_leave_the_kv_alone(with_states, max_step_tokens):
    engine = with_states(16, chunk_size=8, max_step_tokens=max_step_tokens)
    engine.warm(document := text(0, 320))
    replays = [n - engine.explain([*document[:n], 0]).cached_tokens for n in range(1, 321, 3)]
    assert engine.cache_stats()["cached_slots"] == 320
    # Gaps grow with age to twice the mean, and double when two join. LRU would leave 200 tokens.
    assert 8 < max(replays) < 4 * 320 / 16


@pytest.mark.parametrize("count", [1, 2, 5])
def test_few_state_slots_hold_back_requests_and_never_change_an_answer(with_states, model, count):
    engine, chance, hits = with_states(count, chunk_size=4, max_step_tokens=7), random.Random(0), 0
    for turn in range(6):
        prompts = [
            text(chance.randrange(2), chance.randrange(3, 12)) + [turn] * 2 for _ in range(3)
        ]
        for prompt, result in zip(prompts, engine.generate_batch(prompts, 4), strict=True):
            assert_as_stock(model, prompt, result)
        following = prompt + result.token_ids + [1]
        assert_as_stock(model, following, result := engine.generate(following, 1))
        hits += result.cached_tokens > len(prompt)
        assert_no_leak(engine)
    assert (engine.cache_stats()["total_states"], hits > 2) == (count, True)


def test_the_budget_covers_the_state(serve):
    support = serve().support
    stats = serve(max_cache_bytes=10**6).cache_stats()
    sizes = (
        stats["total_states"] * support.bytes_per_state,
        stats["total_slots"] * support.bytes_per_token,
    )
    assert 10**6 - support.bytes_per_token < sum(sizes) <= 10**6
    assert sizes[0] <= sizes[1]
    with pytest.raises(OptionError, match="a sequence's state"):
        serve(max_cache_bytes=support.bytes_per_state)


def test_a_pin_keeps_its_last_snapshots_but_not_the_last_state_slot(with_states):
    engine = with_states(4)
    engine.warm(text(0, 20), pin=True)
    with pytest.raises(BudgetError, match="4 state slots and a request needs one"):
        engine.warm(text(1, 20), pin=True)
    for number in range(2, 8):
        engine.generate(text(number, 30), 2)
    assert [engine.explain(text(0, n)).cached_tokens for n in (20, 21)] == [19, 20]


def test_a_pass_that_runs_out_of_memory_is_redone_from_a_snapshot(serve, model, monkeypatch, costs):
    engine, run, failures = serve(), ModelRunner.run, [False, False, True]
    costs.clear()

    def fail_after_writing(self, batch, pool):
        outputs = run(self, batch, pool)
        if failures and failures.pop(0):
            raise MemoryError
        return outputs

    monkeypatch.setattr(ModelRunner, "run", fail_after_writing)
    assert_as_stock(model, text(0, 30), engine.generate(text(0, 30), 8, ignore_eos=True))
    failures += [True, True]
    with pytest.raises(MemoryError):
        engine.generate(text(1, 30), 8)


def test_sequences_that_run_out_of_memory_together_are_retried_alone(serve, model, monkeypatch):
    engine, run = serve(speculation="off"), ModelRunner.run

    def fail_with_several(self, batch, pool):
        outputs = run(self, batch, pool)
        if len(batch) > 1:
            raise MemoryError
        return outputs

    monkeypatch.setattr(ModelRunner, "run", fail_with_several)
    prompts = [text(number, 30) for number in range(3)]
    for prompt, result in zip(prompts, engine.generate_batch(prompts, 5), strict=True):
        assert_as_stock(model, prompt, result)


def test_a_prefill_that_is_redone_gives_each_prompt_logprob_once(serve, monkeypatch):
    engine, run, passes = serve(max_step_tokens=16), ModelRunner.run, itertools.count()
    expected = engine.generate(text(0, 40), 1, prompt_logprobs=0).prompt_logprobs

    def fail_the_second(self, batch, pool):
        if next(passes) == 1:
            raise MemoryError
        return run(self, batch, pool)

    monkeypatch.setattr(ModelRunner, "run", fail_the_second)
    assert engine.generate(text(0, 40), 1, prompt_logprobs=0).prompt_logprobs == expected


def test_a_pin_of_a_finished_reply_also_serves_a_repeat_of_it(with_states):
    engine = with_states(4, speculation="off")
    chat = text(0, 20) + engine.generate(text(0, 20), 10, ignore_eos=True).token_ids[:-1]
    engine.warm(chat, pin=True)
    for number in range(2, 8):
        engine.generate(text(number, 30), 2)
    assert engine.explain(chat).cached_tokens == len(chat) - 1


def test_stored_snapshots_are_16_tokens_apart_with_large_chunks_too(serve, tmp_path):
    with serve(disk_cache_dir=tmp_path, chunk_size=256) as engine:
        engine.warm([*text(0, 30), EOS, *text(1, 4), EOS, *text(2, 30)])
    assert set(snapshots_in(tmp_path)) == {31, 65}


def test_after_a_restart_an_edit_anywhere_in_a_long_conversation_replays_at_most_256_tokens(
    serve, tmp_path
):
    chance, chat, starts = random.Random(0), [], []
    options = {"disk_cache_dir": tmp_path, "dtype": None, "max_cache_bytes": "20MB"}
    with serve(**options) as engine:
        while len(chat) < 12_000:
            starts.append(len(chat))
            chat += [*text(len(chat), chance.choice([5, 60, 900])), EOS]
            starts.append(len(chat))
            reply = engine.generate(chat, chance.choice([10, 40, 300]), ignore_eos=True)
            chat += reply.token_ids
    engine = serve(**options)
    for edit in [*starts[::5], *chance.sample(range(len(chat)), 8)]:
        engine._client.core.cache.drop_namespaces(b"")
        assert edit - 256 <= engine.explain([*chat[:edit], 0, 0]).cached_tokens <= edit
    edited = [*chat[:1500], 0]
    served, full = engine.generate(edited, 1), engine.generate(edited, 1, "baseline")
    assert torch.equal(served.first_token_logits, full.first_token_logits)


def test_snapshots_come_back_from_every_lasting_tier(serve, model, lasting):
    with serve(**lasting) as engine:
        engine.warm(text(0, 100))
    engine, prompt = serve(**lasting), text(0, 100) + text(1, 5)
    assert engine.generate(prompt, 1, cache_salt="other").cached_tokens == 0
    assert_as_stock(model, prompt, result := engine.generate(prompt, 3))
    (tier,) = engine.cache_stats()["tiers"].values()
    assert (result.cached_tokens, tier["loaded_snapshots"]) == (99, 1)


def test_a_stalled_remote_does_not_cost_the_snapshot_on_disk(serve, valkey, tmp_path, monkeypatch):
    with serve(disk_cache_dir=tmp_path) as engine:
        engine.warm(text(0, 100))
    engine = serve(disk_cache_dir=tmp_path, remote_cache=valkey.emptied().url)
    finish_fetching()
    monkeypatch.setattr(fetch, "STALL_TIMEOUT", 1)
    with valkey.stalled():
        assert engine.generate(text(0, 105), 1).cached_tokens == 99


def test_an_evicted_snapshot_comes_back_from_the_host(with_states, model):
    engine = with_states(4, max_host_bytes="10MB")
    for number in range(6):
        engine.warm(text(number, 40))
    assert_as_stock(model, text(0, 45), result := engine.generate(text(0, 45), 3))
    assert (result.cached_tokens, engine.cache_stats()["tiers"]["host"]["loaded_snapshots"]) == (
        39,
        1,
    )


def test_a_damaged_snapshot_costs_a_replay_from_the_one_before(serve, model, tmp_path, kvboost):
    with serve(disk_cache_dir=tmp_path) as engine:
        engine.warm(text(0, 300))
    stored = snapshots_in(tmp_path)
    assert set(stored) == {256, 299}
    assert '"snapshots": 2' in kvboost("cache", "verify", "--disk-cache-dir", tmp_path, "--json")[1]
    stored[299].write_bytes(stored[299].read_bytes()[:-1] + b"?")
    result = serve(disk_cache_dir=tmp_path).generate(text(0, 310), 3)
    assert_as_stock(model, text(0, 310), result)
    assert result.cached_tokens == 256


@pytest.mark.parametrize("is_cached_before", [False, True])
def test_stored_snapshots_expire_with_their_text(serve, tmp_path, skip_ahead, is_cached_before):
    with serve(disk_cache_dir=tmp_path) as engine:
        if is_cached_before:
            engine.generate(text(0, 300), 1)
        engine.warm(text(0, 300), ttl=60)
        engine.generate([*text(0, 200), 0], 1)
    assert set(snapshots_in(tmp_path)) == {128, 200, 256, 299}
    skip_ahead(61)
    with serve(disk_cache_dir=tmp_path) as engine:
        engine.generate(text(1, 3), 1)
    assert not snapshots_in(tmp_path)


def moving(serve, **options):
    with pytest.warns(UserWarning, match="has not been measured on a real hybrid"):
        engine = serve(hybrid_moved_text=True, **options)
    engine.warm(text(0, 200))
    return engine


MOVED = text(1, 7) + text(0, 200) + text(2, 20)


def test_text_is_moved_only_on_request_and_is_marked_as_approximate(serve, tmp_path):
    (engine := serve()).warm(text(0, 200))
    assert engine.generate(MOVED, 1).cached_tokens == 0
    engine = moving(serve, disk_cache_dir=tmp_path)
    result = engine.generate(MOVED, 3, ignore_eos=True)
    assert (result.exact, result.moved_tokens, result.repaired_tokens) == (False, 170, 30)
    repaired = [(span.start, span.end) for span in result.spans if span.kind == "repaired"]
    assert repaired[-1][1] == 207
    following = MOVED + result.token_ids + text(3, 4)
    assert engine.explain(following).cached_tokens == len(MOVED) + 2
    exact = engine.generate(following, 1, "prefix_cache")
    full = engine.generate(following, 1, "baseline")
    torch.testing.assert_close(exact.first_token_logits, full.first_token_logits, atol=1e-3, rtol=0)


def test_approximate_state_never_reaches_a_tier(serve, tmp_path):
    with moving(serve, disk_cache_dir=tmp_path) as engine:
        engine.generate(MOVED, 60, ignore_eos=True)
    assert set(snapshots_in(tmp_path)) <= {199, 200}


def test_more_repair_loses_less_and_all_of_it_equals_a_full_prefill(serve, model):
    results = [moving(serve, recompute_ratio=x).generate(MOVED, 3) for x in (0, 0.5, 1)]
    assert_as_stock(model, MOVED, results[2])
    assert (results[2].exact, results[2].repaired_tokens) == (True, 200)
    errors = [(x.first_token_logits - results[2].first_token_logits).norm() for x in results]
    assert (np.diff(errors) < 0).all()


def test_audit_judges_moved_text_on_a_hybrid(serve):
    report = moving(serve).audit([text(0, 200), MOVED], 4)
    assert report.audited.approximate == 1
