"""More requests than the pool has room for."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from kvboost.engine import policy
from tests.models import assert_as_stock, text

TOKEN_BYTES = 768


@pytest.mark.parametrize("mode", ["baseline", "prefix_cache", "chunk_kv_reuse"])
def test_a_preempted_sequence_resumes_as_if_it_had_not_been(serve, model, steps, mode):
    engine = serve(max_cache_bytes=400 * TOKEN_BYTES)
    prompts = [text(seed, 50) for seed in range(3)]
    results = engine.generate_batch(prompts, 200, mode, ignore_eos=True, prompt_logprobs=0)
    assert engine.cache_stats()["pauses"] >= 2
    assert [1, 1, 1] in steps
    for prompt, result in zip(prompts, results, strict=True):
        assert_as_stock(model, prompt, result)
        assert (result.generated_tokens, result.prompt_tokens, result.exact) == (200, 50, True)
        assert (result.spans[-1].end, len(result.prompt_logprobs)) == (50, 49)


def test_a_preempted_exact_sequence_takes_no_moved_text_and_keeps_its_seed(serve):
    engine = serve(dtype=None, max_cache_bytes=700 * 384, chunk_size=32)
    prompts, how = (
        [text(seed, 100) for seed in range(3)],
        {"do_sample": True, "seed": 1, "ignore_eos": True},
    )
    alone = [engine.generate(prompt, 300, "baseline", **how) for prompt in prompts]
    for result, expected in zip(engine.generate_batch(prompts, 300, **how), alone, strict=True):
        assert result.token_ids == expected.token_ids
        assert torch.equal(result.first_token_logits, expected.first_token_logits)
    assert engine.cache_stats()["pauses"]


def test_requests_that_share_a_running_prefix_overtake_but_only_so_often(serve, monkeypatch):
    monkeypatch.setattr(policy, "MAX_OVERTAKES", 3)
    engine, shared = serve(max_cache_bytes=400 * TOKEN_BYTES), text(0, 300)
    prompts = [[*shared, 0], text(1, 300), *([*shared, n] for n in range(1, 6))]
    _, other, *kin = engine.generate_batch(prompts, 5, ignore_eos=True)
    assert [each.ttft_ms < other.ttft_ms for each in kin] == [True] * 3 + [False] * 2


def test_a_batching_window_lets_a_late_request_share_the_first_pass(serve, steps, monkeypatch):
    engine, clock, skipped = serve(batch_window_ms=10_000), time.perf_counter, []
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + sum(skipped))
    with ThreadPoolExecutor(2) as threads:
        for count, prompt in enumerate([text(0, 10), text(1, 20)], 1):
            call = threads.submit(engine.generate, prompt, 1)
            while engine.cache_stats()["waiting_requests"] < count and not call.done():
                time.sleep(0.001)
            time.sleep(0.02)  # in which the engine would start, if there were no window
        skipped.append(10)
    assert steps == [[10, 20]]
