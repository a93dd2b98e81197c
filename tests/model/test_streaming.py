from unittest.mock import patch

import pytest
import torch

from kvboost import KVBoost, OptionError
from kvboost.model.layers.replacements import linears_of
from kvboost.model.offload import streaming
from scripts.small_models import small_model
from tests.adapters import save_adapter
from tests.families import check_family, least_budget
from tests.model.layers.test_lora import mixed
from tests.models import assert_no_leak, text, tiny_model


@pytest.fixture(params=["mapped", "copied"])
def transport(request, monkeypatch):
    """Test with both transports. The host one is a GPU's, here without its CUDA stream."""
    if request.param == "copied":
        monkeypatch.setattr(
            "kvboost.model.factory.transport_for",
            lambda device, size, _: streaming.HostTransport(device, size),
        )


@pytest.fixture(scope="module", params=["auto", "cacheblend"])
def resident(request, tmp_path_factory, tokenizer):
    """A model, its options, a function that runs requests, and their results without streaming."""
    model, adapter = (
        tiny_model(dtype=torch.bfloat16, num_hidden_layers=5),
        tmp_path_factory.mktemp("a"),
    )
    options = {"dtype": None, "max_step_tokens": 7, "recompute_strategy": request.param}
    save_adapter(model, adapter)

    def run(engine):
        engine.load_adapter("a", adapter)
        moved = [1, *text(0, 150), *text(1, 20)]
        with patch("kvboost.reuse.repair.plan_corrections", lambda *_: []):
            return [*mixed(engine, text(0, 150), (None, "a")), *mixed(engine, moved, ("a", None))]

    with KVBoost(model, tokenizer, max_cache_bytes="200MB", **options) as engine:
        results = run(engine)
        assert_no_leak(engine)
    return model, options, run, results


@pytest.mark.parametrize(("spare", "streamed"), [(0, 5), (80_000, 4)])
def test_streaming_is_bit_identical(serve, transport, resident, spare, streamed):
    model, options, run, expected = resident
    engine = serve(model, weight_budget=least_budget(serve, model, **options) + spare, **options)
    results = run(engine)
    assert (engine.support.streamed_layers, engine.support.fused_layers) == (streamed, 5)
    for whole, own in zip(expected, results, strict=True):
        assert torch.equal(whole.first_token_logits, own.first_token_logits)
        assert (whole.token_ids, whole.spans) == (own.token_ids, own.spans)
    assert own.moved_tokens
    runner = engine._client.runner
    matrices = [
        x.matrix.weight
        for n in range(5 - streamed)
        for x in linears_of(runner._model.model.layers[n])
    ]
    assert sum(x.nbytes for x in matrices) <= spare


@pytest.mark.parametrize("family", ["gemma3_text", "gpt_oss", "gpt2"])
def test_other_families_stream(serve, transport, family):
    model, options = small_model(family), {"strict": False, "max_step_tokens": 50}
    engine = serve(model, weight_budget=least_budget(serve, model, **options), **options)
    assert engine.support.streamed_layers == 4
    check_family(model, engine)


def test_a_long_prompt_streams_the_weights_once_and_twice_with_repair(serve):
    model = tiny_model(num_hidden_layers=4)
    engine = serve(model, weight_budget=least_budget(serve, model), max_step_tokens=64)
    streamer = engine._client.runner.streamer
    engine.warm([1])
    for prompt, passes in ((text(0, 700), 1), ([1, *text(0, 700), *text(1, 30)], 2)):
        before, result = streamer.loads, engine.generate(prompt, 1)
        assert streamer.loads - before == 4 * passes
    assert result.moved_tokens > 500


def test_the_next_layer_is_prefetched_before_this_one_computes():
    class Recorded:
        def store(self, data, buffer):
            return data

        def prefetch(self, *arguments):
            calls.append(arguments)

        def wait(self, buffer):
            calls.append(buffer)

    calls, streamer = [], streaming.Streamer(Recorded())
    for _ in range(3):
        streamer.add([])
    for layer in (0, 1, 2, 0):
        streamer.load_layer(layer)
    assert calls == [(0, 0, None), 0, (1, 1, None), 1, (2, 0, 0), 0, (0, 0, 2), 0]


def test_a_model_that_would_not_fit_streams_with_a_message(serve, monkeypatch, caplog):
    model = tiny_model(num_hidden_layers=5)
    assert serve(model).support.streamed_layers == 0
    monkeypatch.setattr("kvboost.model.offload.placement.free_memory", lambda _: 500_000)
    assert serve(model).support.streamed_layers == 5
    assert "do not fit in free memory, so 5 of 5 layers are streamed" in caplog.text


def test_what_cannot_work_is_refused_at_load(serve, model, tmp_path, folder):
    least = least_budget(serve, model)
    with pytest.raises(OptionError, match="give at least 1MB"):
        serve(weight_budget=least - 1)
    with pytest.raises(OptionError, match="weight_budget cannot serve a bloom model"):
        serve(small_model("bloom"), strict=False, weight_budget="1GB")
    (tmp_path / "file").touch()
    with pytest.raises(OptionError, match=r"cannot spill to .*file"):
        serve(weight_budget=least, spill_dir=tmp_path / "file")
    with KVBoost.from_pretrained(
        folder, weight_budget=200_000, spill_dir=tmp_path / "spill"
    ) as engine:
        assert (engine.support.streamed_layers, engine.verify_correctness()) == (3, True)
        assert not any((tmp_path / "spill").iterdir())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_packing_in_strips_is_bit_identical(monkeypatch, tokenizer, dtype):
    logits = []
    for strip in (1 << 30, 1):
        monkeypatch.setattr("kvboost.model.layers.weights.STRIP", strip)
        model = tiny_model(dtype=dtype, mlp_bias=True, intermediate_size=201)
        logits.append(
            KVBoost(model, tokenizer, consume=True).generate(text(0, 9), 1).first_token_logits
        )
    assert torch.equal(*logits)
