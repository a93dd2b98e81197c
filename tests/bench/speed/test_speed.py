from functools import partial
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch

from kvboost.bench.speed import accuracy, comparison
from kvboost.bench.speed.breakdown import stages_timed
from kvboost.bench.speed.engines import KVBoostEngine, Run
from kvboost.bench.speed.huggingface import transformers_peers
from kvboost.bench.speed.roofline import Limits, roofline_ms
from kvboost.bench.speed.workloads import Workload
from tests.bounds import assert_within_rounding, in_bfloat16
from tests.models import stock_logits, text, tiny_model
from tests.tools import needs

ONE = Workload("", ("other", "a long document, then"), ("a long document, why?",))
BATCH = Workload("", ONE.seen, ("a long document, why?", "a long document, how?"), "all tokens", 5)


class Peer(SimpleNamespace):
    __hash__ = object.__hash__


def test_each_peer_reuses_its_prefix_and_gives_the_logits_of_a_full_prefill(model, tokenizer):
    expected = stock_logits(model, tokenizer.encode(ONE.prompts[0]))[0]
    for peer in transformers_peers([tiny_model(dtype=torch.float64), model], tokenizer) * 2:
        peer.prepare(ONE)
        run = peer.run(ONE)
        assert run.reused == (18 / 22 if peer.caches else 0)
        torch.testing.assert_close(run.logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("tied", [True, False])
def test_llama_cpp_runs_the_same_model_from_the_same_prefix(tokenizer, tied):
    needs("llama-cpp-python", find_spec("llama_cpp"))
    from kvboost.bench.speed.llama import llama_peers

    model = tiny_model(tie_word_embeddings=tied, intermediate_size=96)
    expected = stock_logits(model, ids := tokenizer.encode(ONE.prompts[0]))[0]
    rounded = stock_logits(in_bfloat16(model), ids)[0]
    with llama_peers(model, tokenizer, 2) as peers:
        assert len(peers) == 4
        for peer in peers:
            for workload in (ONE, BATCH, Workload("", (), ONE.prompts), ONE):
                peer.prepare(workload)
                run = peer.run(workload)
                assert run.reused == (18 / 22 if workload.seen else 0)
                assert_within_rounding(run.logits, expected, rounded)
            assert_within_rounding(peer.all_logits(ids)[-1], expected, rounded)
            peer.prepare(BATCH)
            rows = [(token, 18 + n, 1, n == 3) for n, token in enumerate(ids[18:])]
            (of_the_second,) = peer._decode(rows)
            assert_within_rounding(torch.from_numpy(of_the_second), expected, rounded)


@pytest.fixture
def fix_times(monkeypatch):
    """Gives each engine a fixed time, and returns the list of the workloads and engines timed."""

    def fix(costs):
        timed = []

        def fake(tested, workload):
            timed.append((workload.name, tested.name))
            if isinstance(tested, KVBoostEngine):
                tested.run(workload)
            return Run(None, None, 0), costs[tested.name]

        monkeypatch.setattr(comparison, "_time", fake)
        return timed

    return fix


def test_a_peer_is_shown_at_its_best_and_a_slow_setting_prefills_once(serve, fix_times):
    costs = {"KVBoost": 2, "a slow": 25, "a near": 12, "a best": 10, "b only": 40}
    costs |= {"a slowest": 31, "b bare": 60, "b bare too": 70}
    timed = fix_times(costs)
    peers = [
        Peer(name=n, family=n[0], caches="bare" not in n, supports=bool) for n in list(costs)[1:]
    ]
    asked = [Workload(name, (), ("x" * n,)) for name, n in (("1", 600), ("2", 600), ("short", 9))]
    asked += [Workload("seen", ("x" * 600,), ("x" * 609,)), Workload("far", (), ("x" * 250,))]
    outcome = comparison.Comparison(serve(), peers, None).run(asked, 2, lambda *_: None)[0]
    assert (outcome.speedup, outcome.peers["a"].name, outcome.peers["b"].median) == (
        5,
        "a best",
        40,
    )
    assert [name for name, peer in timed if name and peer == "a slow"] == [
        "1",
        "short",
        "seen",
        "far",
    ]
    assert [name for name, peer in timed if name and peer == "a slowest"] == ["short", "seen"]
    assert sum(bool(name) and peer == "a near" for name, peer in timed) == 10
    assert outcome.speedup_over_no_cache == 30


def test_only_contenders_run_every_round(serve, fix_times):
    timed = fix_times(costs := {"KVBoost": 2, "best": 10, "near": 12, "far": 14})
    peers = [Peer(name=n, family=n, caches=True, supports=bool) for n in list(costs)[1:]]
    asked = [Workload(name, (), ("x" * 300,)) for name in "12"]
    race = comparison.Comparison(serve(), peers, None, contenders_only=True)
    first, second = race.run(asked, 3, lambda *_: None)
    assert (set(first.peers), set(second.peers)) == ({"best", "near", "far"}, {"best", "near"})
    assert [timed.count(("1", name)) for name in costs] == [3, 3, 3, 1]


def test_accuracy_covers_every_position_of_every_window(serve, model, monkeypatch):
    monkeypatch.setattr(accuracy, "WINDOW", 40)
    ids, other = text(0, 70), tiny_model(intermediate_size=96)
    engines = {
        "same": partial(accuracy.kvboost_logits, serve(max_step_tokens=16)),
        "other": lambda window: other(torch.tensor([window])).logits[0].detach(),
    }
    same, different = accuracy.accuracies(model, engines, ids, lambda *_: None)
    assert (same.tokens, same.same_top_token, same.divergence < 1e-6) == (70, 1, True)
    p, q = (
        torch.cat([x(torch.tensor([w])).logits[0] for w in (ids[:40], ids[40:])]).log_softmax(-1)
        for x in (model, other)
    )
    expected = torch.nn.functional.kl_div(q, p, reduction="batchmean", log_target=True)
    assert different.divergence == pytest.approx(expected.item(), 1e-3)


def test_decoding_is_timed_from_the_first_token(monkeypatch):
    monkeypatch.setattr(
        comparison, "time", SimpleNamespace(perf_counter=iter([0, 10] * 2).__next__)
    )
    peer = SimpleNamespace(prepare=bool, run=lambda _: Run(2, torch.zeros(3), 0))
    kinds = (Workload("", (), ("a", "b"), timed, 5) for timed in ("decoding", "all tokens"))
    assert [comparison._time(peer, each)[1] for each in kinds] == [8000 / 4, 10_000 / (2 * 5)]


def test_the_roofline_is_the_slower_of_arithmetic_and_memory(serve, model):
    engine = serve(dtype=None)
    runner, results = engine._client.runner, [engine.generate(text(0, 1), 1)]
    weights = sum(each.numel() for each in model.parameters() if each.ndim == 2)
    by_memory = roofline_ms(Limits(1e9, 1), runner, ONE, results)
    assert by_memory == pytest.approx((2 * weights + runner.cache_spec.bytes_per_token) / 1e6)
    assert roofline_ms(Limits(1, 1e9), runner, ONE, results) == pytest.approx(
        2 * weights / 1e6, 0.05
    )


def test_only_moved_text_spends_time_on_rotating(serve):
    engine = serve()
    with stages_timed() as cold:
        engine.generate(text(0, 300), 1)
    with stages_timed() as moved:
        engine.generate([1, *text(0, 300)], 1)
    assert cold["rotate"] == 0 < min(moved.values())
