import subprocess
import sys
import threading
import time

import pytest
import torch

from kvboost.model import ModelRunner
from kvboost.sampling.divergence import divergence
from tests.models import assert_as_stock, text, tiny_model
from tests.reuse.test_repair import HEADER, QUESTION, A, B

PROMPT = [*HEADER, *B, *A, *QUESTION]


def settle(engine):
    deadline = time.monotonic() + 60
    while engine.cache_stats()["idle_backlog"] or idle_threads():
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return engine.cache_stats()


def idle_threads():
    return [thread for thread in threading.enumerate() if thread.name == "kvboost-idle"]


@pytest.mark.parametrize("heal", [True, False])
def test_after_healing_a_follow_up_is_exact_and_equals_a_full_prefill(serve, model, heal):
    engine = serve(heal=heal)
    engine.warm(A + B)
    first = engine.generate(PROMPT, 6, ignore_eos=True)
    stats = settle(engine)
    assert (first.exact, stats["healed_requests"], stats["approximate_hits"]) == (False, heal, 1)
    follow_up = [*PROMPT, *first.token_ids, 9]
    result = engine.generate(follow_up, 6)
    assert (result.exact, result.cached_tokens) == (heal, 240)
    if heal:
        assert_as_stock(model, follow_up, result)


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_a_reply_heals_its_prompt_as_it_runs_and_keeps_its_bits(serve, family, monkeypatch):
    monkeypatch.setattr("kvboost.engine.healing.HealPace.rows", lambda _: 7)
    monkeypatch.setattr("kvboost.engine.background.BackgroundTasks._work", lambda _: None)
    replies = []
    for heal in False, True:
        engine = serve(tiny_model(family), dtype=None, heal=heal, speculation="off")
        engine.warm(A + B)
        replies.append(first := engine.generate(PROMPT, 60, ignore_eos=True, logprobs=0))
        result = engine.generate(follow_up := [*PROMPT, *first.token_ids, 9], 1)
        assert (first.exact, result.exact) == (False, heal)
    assert replies[0].logprobs == replies[1].logprobs
    assert result.cached_tokens > len(PROMPT) + 30
    full = engine.generate(follow_up, 1, "baseline")
    assert torch.equal(result.first_token_logits, full.first_token_logits)


@pytest.fixture
def held_step(monkeypatch):
    """Holds the idle thread inside its first step, and lists the rows of that thread's steps."""
    entered, go, rows, run = threading.Event(), threading.Event(), [], ModelRunner.run

    def gated(self, batch, pool):
        rows.append(sum(len(each.tokens) for each in batch))
        if threading.current_thread().name == "kvboost-idle":
            entered.set()
            assert go.wait(60)
        return run(self, batch, pool)

    monkeypatch.setattr(ModelRunner, "run", gated)
    yield entered, go, rows
    go.set()


def test_a_real_request_interrupts_healing_within_a_step_and_no_work_is_lost(serve, held_step):
    engine, (entered, go, rows) = serve(heal=True), held_step
    engine.warm(A + B)
    first = engine.generate(PROMPT, 1)
    rows.clear()
    assert entered.wait(60)
    caller = threading.Thread(target=engine.generate, args=(text(9, 7), 1))
    caller.start()
    while not engine._client.core.scheduler.arrivals:
        time.sleep(0.001)
    go.set()
    caller.join()
    assert settle(engine)["healed_requests"] == 1
    exact = next(span.start for span in first.spans if span.kind == "moved")
    assert rows[:2] == [64, 7]
    assert sum(rows) - 7 == len(PROMPT) - exact


def test_resetting_the_cache_ends_healing(serve, held_step):
    engine, (entered, go, _) = serve(heal=True), held_step
    engine.warm(A + B)
    engine.generate(PROMPT, 1)
    assert entered.wait(60)
    resetting = threading.Thread(target=engine.reset_cache)
    resetting.start()
    while len(engine._client._lock._queue) < 2:
        time.sleep(0.001)
    go.set()
    resetting.join()
    stats = settle(engine)
    assert (stats["hot_chunks"], stats["healed_requests"]) == (0, 0)


def test_a_request_succeeds_and_is_healed_later_if_no_thread_can_start(serve, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    engine = serve(heal=True)
    engine.warm(A + B)
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        assert not engine.generate(PROMPT, 1).exact
    engine.generate([1], 1)
    assert settle(engine)["healed_requests"] == 1


def test_healing_stays_in_the_requests_namespace(serve):
    engine = serve(heal=True)
    engine.warm(A + B, cache_salt="a")
    engine.generate(PROMPT, 1, cache_salt="a")
    settle(engine)
    assert engine.generate(PROMPT, 1, cache_salt="a").exact
    assert engine.generate(PROMPT, 1).cached_tokens == 0


def test_live_audit_compares_approximate_outputs_with_full_prefills(serve):
    engine, pairs = serve(audit_rate=1, recompute_strategy="none"), []
    assert engine.cache_stats()["audit_agreement"] is None
    for salt in "abcdef":
        prompt = [*PROMPT, ord(salt)]
        engine.warm(A + B, cache_salt=salt)
        pairs.append(
            (engine.generate(prompt, 2, "baseline"), engine.generate(prompt, 2, cache_salt=salt))
        )
    engine.warm(A + B)
    engine.generate(A + B, 2)  # exact, so there is nothing to check
    stats = settle(engine)
    agreement = sum(full.token_ids == served.token_ids for full, served in pairs) / 6
    loss = sum(divergence(a.first_token_logits, b.first_token_logits) for a, b in pairs) / 6
    assert (stats["audited_requests"], stats["audit_agreement"]) == (6, agreement)
    assert agreement < 1
    assert stats["audit_divergence"] == pytest.approx(loss, rel=1e-3)


def test_live_audit_does_not_heal_unless_asked_to(serve):
    engine = serve(audit_rate=1)
    engine.warm(A + B)
    engine.generate(PROMPT, 2)
    assert settle(engine)["audited_requests"] == 1
    assert not engine.explain(PROMPT).exact


def test_a_program_ends_cleanly_while_healing(folder):
    program = f"""
import time, kvboost
engine = kvboost.KVBoost.from_pretrained({str(folder)!r}, heal=True, max_step_tokens=1)
engine.warm({A + B})
assert not engine.generate({PROMPT}, 1).exact
time.sleep(0.06)
"""
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=120
    )
    assert (done.returncode, "Traceback" in done.stderr) == (0, False)
