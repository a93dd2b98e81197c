import pickle
from importlib.util import find_spec

import pytest
import torch
from torch import nn

from kvboost import ClosedError, KVBoost, OptionError
from kvboost.extras import has_extra
from kvboost.kernels.layout import PassShape
from kvboost.model import make_runner
from kvboost.model.parallel.shard import shard
from kvboost.model.parallel.worker import Worker
from kvboost.model.runner.dummy_batch import dummy_batch
from kvboost.options import Options
from scripts.small_models import small_model
from tests.models import assert_as_stock, assert_no_leak, text, tiny_model
from tests.tools import needs

DEVICE = "cuda" if torch.cuda.device_count() > 1 else "cpu"


def assert_a_dead_rank_ends_the_stream(engine):
    processes = engine._client.runner._group._processes
    next(stream := engine.stream(text(6, 20), 50, ignore_eos=True))
    processes[1].kill()
    with pytest.raises(ClosedError, match=r"rank . (has died|failed)"):
        list(stream)
    assert all(process.poll() is not None for process in processes)


def test_two_ranks_give_what_one_does_and_a_dead_one_is_an_error(tmp_path, tokenizer):
    tiny_model(attention_bias=True, mlp_bias=True, intermediate_size=89).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    options, results = (
        {"dtype": "float32", "max_cache_bytes": 700 * 768, "eviction": "importance"},
        [],
    )
    for ranks in (1, 2):
        options |= {"device": DEVICE, "tensor_parallel": ranks, "disk_cache_dir": tmp_path / "kv"}
        engine = KVBoost.from_pretrained(tmp_path, **options)
        moved = [text(n, 9) + text(0, 200) + text(2, 20) for n in (1, 3)]
        found = [engine.generate(text(0, 200), 6) for _ in range(2)]
        found += engine.generate_batch(moved, 6)
        engine.flush()
        engine.warm(text(5, 700))  # which leaves the first text only on the disk
        results.append([*found, engine.generate(text(0, 200), 6)])
        assert_no_leak(engine)
    for one, two in zip(*results, strict=True):
        assert (one.token_ids, one.spans) == (two.token_ids, two.spans)
        torch.testing.assert_close(
            one.first_token_logits, two.first_token_logits, atol=1e-3, rtol=0
        )
    assert [x.cached_tokens > 150 for x in results[1]] == [False, True, True, True, True]
    assert results[1][2].moved_tokens
    group = engine._client.runner._group
    assert [x.shape[2] for x in group.broadcast("pool", "read", [0])] == [1, 1]
    assert_a_dead_rank_ends_the_stream(engine)
    engine.close()


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory, tokenizer):
    """Returns an engine for the tiny Qwen2. Ranks start slowly, so they serve until one dies."""
    tiny_model("qwen2").save_pretrained(path := tmp_path_factory.mktemp("qwen2"))
    tokenizer.save_pretrained(path)
    options, engines = {"dtype": "float32", "device": DEVICE, "max_cache_bytes": "1MB"}, []

    def running():
        if not engines or not engines[-1]._client.runner.is_alive:
            engines.append(KVBoost.from_pretrained(path, tensor_parallel=2, **options))
        return engines[-1]

    yield running
    for engine in engines:
        engine.close()


def test_two_ranks_serve_a_model_with_sliding_windows(two_ranks):
    engine = two_ranks()
    assert_as_stock(tiny_model("qwen2"), text(0, 100), engine.generate(text(0, 100), 3))
    assert engine.generate(text(1, 9) + text(0, 100) + text(2, 20), 1).moved_tokens


def test_a_server_with_a_dead_rank_is_unhealthy(two_ranks, monkeypatch):
    needs("the server extra, with requests,", has_extra("server") and find_spec("requests"))
    import requests

    from tests.server.hosts import hosted, post

    engine = two_ranks()
    monkeypatch.setenv("no_proxy", "*")
    with hosted(engine) as url:
        assert post(url, prompt="Hi", max_tokens=2).status_code == 200
        assert_a_dead_rank_ends_the_stream(engine)
        assert requests.get(url + "/health").status_code == 503
        assert post(url, prompt="Hi").status_code == 503


@pytest.mark.parametrize("family", ["qwen3_moe", "gemma2", "gpt_neox", "mixtral"])
def test_a_rank_holds_half_of_the_attention(family):
    def attention(model):
        own = (x for name, x in model.named_modules() if "att" in name and isinstance(x, nn.Linear))
        return sum(x.weight.numel() for x in own)

    whole = attention(model := small_model(family))
    shard(model, 1, 2)
    assert 2 * attention(model) == whole


def test_what_cannot_be_split_is_refused(folder, serve):
    with pytest.raises(
        OptionError, match="does not divide the model's 4 heads and 2 KV heads; give 1 or 2"
    ):
        KVBoost.from_pretrained(folder, tensor_parallel=4)
    with pytest.raises(OptionError, match="use from_pretrained"):
        serve(tensor_parallel=2)
    with pytest.raises(OptionError, match="cannot be used with weight_budget"):
        KVBoost.from_pretrained(folder, tensor_parallel=2, weight_budget="1GB")


def test_a_worker_sends_each_sequences_logits_once(model):
    worker, runner = Worker(0), make_runner(model, torch.device("cpu"), Options())
    worker._runner = runner
    worker.open_pool(100)
    outputs = worker.run(dummy_batch(PassShape(32, 32), worker._pool, runner.vocab_size, 1))
    assert len(pickle.dumps(outputs)) < 2 * sum(x.logits.nbytes for x in outputs)
