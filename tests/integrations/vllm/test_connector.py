"""The connector's logic, on the stand-in of `host.py`. `real_vllm.py` tests it in vLLM itself."""

import random
import time

import pytest
import torch

from kvboost import GenerationMode, OptionError
from kvboost.integrations.vllm.messages import Offer, Prompt, Replies
from kvboost.integrations.vllm.settings import AdapterHashes, mode_of, read_settings
from kvboost.integrations.vllm.tracker import RequestTracker
from tests.integrations.vllm.host import Host
from tests.models import stock_logits, text, tiny_model

EXACT_ONLY = GenerationMode.PREFIX_CACHE
DOCUMENT = text(0, 250)
MOVED = [*text(1, 9), *DOCUMENT[125:], *text(2, 80), *DOCUMENT[:125], *text(3, 30)]


@pytest.fixture
def host(model, tokenizer):
    """Makes hosts, and then proves that none holds a slot or a request."""
    hosts = []

    def make(model=model, **options):
        hosts.append(Host(model, tokenizer, **options))
        return hosts[-1]

    yield make
    for each in hosts:
        stats = each.worker.core.scheduler.stats()
        assert stats["free_slots"] + stats["cached_slots"] == stats["total_slots"]
        assert (each.worker._sequences, each.tracker._prefills) == ({}, {})
        each.worker.core.close()


def assert_as_stock(model, request):
    expected = stock_logits(model, request.tokens[:-1], len(request.logits))
    torch.testing.assert_close(torch.stack(request.logits), expected, atol=1e-3, rtol=0)


def counts(request):
    return [request.report[f"{kind}_tokens"] for kind in ("exact", "moved", "repaired", "new")]


def test_a_miss_is_computed_by_the_host_and_then_hits_to_the_token(host, model):
    server = host()
    server.model.rows_repaired = 0
    cold, warm = server.generate(DOCUMENT, 3), server.generate([*DOCUMENT[:203], 1, 2], 3)
    assert (counts(cold), counts(warm)) == ([0, 0, 0, 250], [203, 0, 0, 2])
    assert (server.rows_computed, server.model.rows_repaired) == (250 + 2 + 2 + 2, 0)
    assert (warm.report["exact"], cold.report["miss_reason"]) == (True, "never_seen")
    assert_as_stock(model, warm)


@pytest.mark.parametrize("options", [{}, {"recompute_ratio": 0.4}, {"recompute_strategy": "none"}])
def test_moved_text_gives_what_the_engine_does(host, serve, options):
    server, engine = host(**options), serve(**options)
    server.generate(DOCUMENT)
    engine.generate(DOCUMENT, 1)
    request, result = server.generate(MOVED), engine.generate(MOVED, 1)
    assert counts(request)[1:3] == [result.moved_tokens, result.repaired_tokens]
    assert (request.report["exact"], result.moved_tokens > 30) == (False, True)
    torch.testing.assert_close(request.logits[0], result.first_token_logits, atol=1e-3, rtol=0)


def test_a_full_repair_is_exact(host, model):
    server = host(recompute_ratio=1)
    server.generate(DOCUMENT)
    request = server.generate(MOVED, 3)
    assert (request.report["exact"], request.report["repaired_tokens"]) == (True, 250)
    assert_as_stock(model, request)


def test_approximate_kv_never_serves_an_exact_request(host, model):
    server = host()
    server.generate(DOCUMENT)
    server.generate(MOVED)
    assert not server.generate([*MOVED, 1, 2]).report["exact"]
    exact = server.generate([*MOVED, 1, 2], mode=EXACT_ONLY)
    assert (exact.report["exact"], exact.report["exact_tokens"] < 30) == (True, True)
    assert_as_stock(model, exact)


@pytest.mark.parametrize(
    "other",
    [{"salt": "b"}, {"adapter": b"b"}, {"mode": GenerationMode.BASELINE}, {"reads_cache": False}],
)
def test_salts_and_adapters_share_nothing(host, other):
    server, own = host(), {"salt": "a", "adapter": b"a"}
    server.generate(DOCUMENT, **own)
    assert counts(server.generate(DOCUMENT, **own | other)) == [0, 0, 0, 250]
    assert counts(server.generate(DOCUMENT, **own)) == [249, 0, 0, 1]
    assert server.generate(MOVED, **own).report["moved_tokens"] == 0  # it has an adapter


def test_another_host_hits_from_a_tier(host, model, lasting):
    first = host(**lasting)
    first.generate(DOCUMENT)
    first.worker.core.cache.tiers.flush()
    exact, moved = host(**lasting).generate(DOCUMENT, 2), host(**lasting).generate(MOVED)
    assert (counts(exact), moved.report["moved_tokens"] > 100) == ([249, 0, 0, 1], True)
    assert_as_stock(model, exact)


@pytest.mark.parametrize("method", ["write_kv", "forward"])
def test_a_failed_load_or_repair_costs_a_recomputation(host, model, method, caplog):
    server = host()
    server.generate(DOCUMENT)
    setattr(server.model, method, None)
    request = server.generate(MOVED, 2)
    assert (request.report["exact"], counts(request)) == (True, [0, 0, 0, len(MOVED)])
    assert server.tracker.take_counts().get("failed_loads", 0) == (method == "write_kv")
    assert "TypeError" in caplog.text
    assert_as_stock(model, request)


def test_kv_that_the_host_did_not_show_is_not_cached(host):
    server = host()
    server.shows_kv = False
    with pytest.warns(UserWarning, match="did not see the KV"):
        server.generate(DOCUMENT)
    server.shows_kv = True
    assert counts(server.generate(DOCUMENT)) == [0, 0, 0, 250]


def test_a_prompt_is_cached_only_up_to_the_step_that_stops_its_caching(host, model):
    server = host()
    request = server.add(DOCUMENT, 2)
    while not request.computed:
        server.step()
    server.tracker.stop_caching(request.id)
    server.drain()
    assert counts(server.generate(DOCUMENT)) == [server.budget, 0, 0, 250 - server.budget]
    assert_as_stock(model, request)


def test_a_prompt_that_the_pool_cannot_hold_is_served_without_it(host, model, caplog):
    assert_as_stock(model, host(max_cache_bytes="50KB").generate(DOCUMENT, 2))
    assert "a prompt is not cached" in caplog.text


def test_a_core_that_keeps_failing_stalls_no_request(host, model, monkeypatch):
    server = host()
    with monkeypatch.context() as patch:
        patch.setattr(server.worker.core.scheduler, "schedule", None)
        assert_as_stock(model, server.generate(DOCUMENT, 2))


def test_a_prompt_waits_only_so_long_for_room_in_the_pool(host, model, monkeypatch):
    server = host(max_cache_bytes="250KB")
    server.tracker.offered_tokens("never admitted", lambda: Prompt(text(5, 250), EXACT_ONLY))
    monkeypatch.setattr("kvboost.integrations.vllm.worker.MAX_WAIT_SECONDS", 0.05)
    assert_as_stock(model, server.generate(DOCUMENT, 2))
    server.tracker.finish("never admitted")
    server.step()


def test_a_long_queue_is_not_all_sent_to_the_worker(host, monkeypatch):
    monkeypatch.setattr("kvboost.integrations.vllm.tracker.MAX_WAITING_TOKENS", 400)
    server = host()
    requests = [server.add(text(n, 250)) for n in range(6)]
    server.step()
    assert len(server.worker._sequences) == 2
    server.drain()
    assert all(request.logits for request in requests)


@pytest.mark.parametrize("load_failed", [False, True])
def test_a_request_that_vllm_puts_back_does_not_wait_behind_a_full_queue(load_failed):
    tracker, prompt = RequestTracker(), Prompt([1] * 40_000, EXACT_ONLY)
    tracker.offered_tokens("first", lambda: prompt)
    tracker.receive(Replies({ticket: Offer(39_999) for ticket in tracker.take_commands().prompts}))
    tracker.admit("first", 39_999, [0])
    tracker.offered_tokens("second", lambda: prompt)
    tracker.take_commands()
    tracker.receive(Replies(loads={"first": not load_failed}))
    offered, sent = tracker.offered_tokens("first", lambda: prompt), tracker.take_commands().prompts
    assert (offered, len(sent)) == ((0, 0) if load_failed else (None, 1))


@pytest.mark.parametrize("bits", [16, 8])
def test_evicted_text_comes_back_from_the_host_tier_and_quantized_kv_is_not_exact(host, bits):
    server = host(max_cache_bytes="250KB", max_host_bytes="1MB", kv_cache_bits=bits)
    for prompt in DOCUMENT, text(5, 300):
        server.generate(prompt)
    request = server.generate(DOCUMENT)
    assert (counts(request), request.report["exact"]) == ([249, 0, 0, 1], bits == 16)
    assert server.worker.core.scheduler.stats()["tiers"]["host"]["loaded_tokens"] > 200


def test_decoding_goes_on_while_a_prompt_is_repaired(host):
    server = host(max_step_tokens=16)
    server.generate(DOCUMENT)
    decoding, moved = server.add(text(9, 5), 500), server.add(MOVED)
    while not moved.logits:
        server.step()
    assert len(decoding.logits) > 8
    server.finish(decoding)
    server.drain()


def test_a_reset_empties_the_cache_even_of_a_prompt_that_was_offered(host, model):
    server = host()
    server.generate(DOCUMENT)
    request = server.add(DOCUMENT)
    server.step()
    server.tracker.reset()
    server.drain()
    assert counts(server.generate(DOCUMENT)) == [249, 0, 0, 1]
    assert counts(request) == [0, 0, 0, 250]
    assert_as_stock(model, request)


@pytest.mark.parametrize(("seed", "lag"), [(0, 0), (1, 0), (2, 0), (1, 1), (2, 1)])
def test_mixed_requests_with_aborts_and_preemption(host, model, seed, lag):
    chance, passages = random.Random(seed), [text(n, 50) for n in range(6)]
    server, requests = host(blocks=30, budget=70, lag=lag, max_cache_bytes="500KB"), []
    for _ in range(400):
        if chance.random() < 0.12:
            prompt = [x for part in chance.sample(passages, chance.randint(1, 3)) for x in part]
            mode = chance.choice([EXACT_ONLY, GenerationMode.CHUNK_KV_REUSE])
            request = server.add([*prompt, chance.randrange(3)], chance.randint(1, 40), mode=mode)
            requests.append(request)
        if chance.random() < 0.03 and (active := server.waiting + server.running):
            server.finish(chance.choice(active))
        server.step()
    server.drain()
    answered = [x for x in requests if x.logits]
    for request in answered:
        assert request.report["exact"] or request.fields["mode"] is not EXACT_ONLY
        assert torch.stack(request.logits).isfinite().all()
        if request.report["exact"]:
            assert_as_stock(model, request)
    assert server.preemptions
    assert {x.report["exact"] for x in answered} == {True, False}
    assert "failed_loads" not in server.tracker.take_counts()


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("smollm3", {"no_rope_layers": [1, 0, 1]}, None),
        (
            "llama",
            {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}},
            None,
        ),
        (
            "llama",
            {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
            "fixed frequencies",
        ),
        ("cohere", {}, "layer 0 do not rotate"),  # it pairs neighbouring channels
    ],
)
def test_the_probe_finds_whether_keys_can_be_rotated(host, family, changes, reason):
    server = host(tiny_model(family, **changes))
    assert (
        reason in server.runner.cannot_move_reason
        if reason
        else not server.runner.cannot_move_reason
    )
    if family == "smollm3":
        assert server.runner.frequencies()[0].any(1).tolist() == [True, False, True]


@pytest.mark.parametrize(
    ("extra_config", "message"),
    [
        ({"heal": True}, "no option 'heal'"),
        ({"mode": "fast"}, "mode must be"),
        ({"recompute_ratio": 2}, "recompute_ratio must be"),
        ({"recompute_strategy": "cacheblend"}, "auto or none"),
    ],
)
def test_options_that_cannot_work_are_refused(extra_config, message):
    with pytest.raises(OptionError, match=message):
        read_settings(extra_config)


@pytest.mark.parametrize(
    ("params", "mode"),
    [
        (None, "chunk_kv_reuse"),
        ({"other": 1}, "chunk_kv_reuse"),
        ({"kvboost": {"mode": "baseline"}}, "baseline"),
        ({"kvboost": {"mode": ["exact"]}}, "prefix_cache"),
        ({"kvboost": "exact"}, "prefix_cache"),
    ],
)
def test_a_requests_mode_is_exact_if_it_cannot_be_read(params, mode):
    assert mode_of(params, GenerationMode.CHUNK_KV_REUSE) == mode


def test_an_adapter_is_named_by_its_content_until_its_files_change(tmp_path):
    for name, weights in ("a", "1"), ("b", "1"), ("c", "2"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "adapter_config.json").write_text("{}")
        (tmp_path / name / "adapter_model.safetensors").write_text(weights)
    time.sleep(0.05)
    hashes = AdapterHashes()
    a, b, c, missing = (hashes.of(n, str(tmp_path / name)) for n, name in enumerate("abcd"))
    assert (a == b != c, missing) == (True, None)
    assert AdapterHashes(may_swap=True).of(0, str(tmp_path / "a")) not in (a, None)
    time.sleep(0.05)
    (tmp_path / "a" / "adapter_model.safetensors").write_text("2")
    path = str(tmp_path / "a")
    assert [hashes.of(0, path), hashes.of(1, path)] == [None, None]
    assert hashes.of(2, str(tmp_path / "c"), is_reloaded=True) is None
    assert hashes.of(9, path) == hashes.of(9, path) not in (a, c, None)
