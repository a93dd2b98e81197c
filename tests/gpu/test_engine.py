"""The engine on a CUDA device, real or simulated, against the stock model."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from kvboost import GenerationMode, KVBoost
from kvboost.api.replay import follow_replies, reply_logits
from kvboost.cache.manager import KVCacheManager
from kvboost.kernels.layout import PassShape
from kvboost.model.layers.calibration import as_adapter
from kvboost.model.layers.rope import current_positions
from kvboost.model.runner.dummy_batch import dummy_batch
from kvboost.model.runner.graphs import CudaGraphs
from tests.awq_files import write_awq
from tests.bounds import assert_logits_within_rounding
from tests.families import least_budget, stock
from tests.gpu.models import MODELS
from tests.models import text
from tests.tools import needs_transformers

pytestmark = pytest.mark.usefixtures("cuda", "only_graphs", "always_moves")
ON_DEVICE = {"dtype": None, "device": "cuda", "max_cache_bytes": "2MB", "speculation": "off"}


def assert_near(model, prompt, result):
    if result.exact:
        assert_logits_within_rounding(result.first_token_logits, model, prompt)
    else:  # Moved or quantized KV adds an error that is not rounding.
        assert (result.first_token_logits - stock(model, prompt)[-1]).abs().max() < 0.25


@pytest.fixture
def replays(monkeypatch):
    """The shape of each graph that is replayed."""
    shapes, replay = [], CudaGraphs._replay
    monkeypatch.setattr(CudaGraphs, "_replay", lambda *x: shapes.append(x[1]) or replay(*x))
    return shapes


FUSED_LAYERS = {
    "qwen2": 2,
    "granite": 0,  # it scales its residuals, which a fused layer would not
    "qwen3_moe": 2,
    "qwen3_5_text": 1,
    "gemma4_text": 4,
    "deepseek_v3": 0,
    "gpt_oss": 0,
    "bamba": 0,
    "llama4_text": 0,
    "gpt2": 0,
}


@pytest.mark.filterwarnings("error:decoding runs without")
@pytest.mark.parametrize(("family", "fused_layers"), FUSED_LAYERS.items())
def test_each_kind_of_layer_decodes_in_a_padded_graph(
    serve, only_graphs, replays, family, fused_layers
):
    if family not in ("qwen2", "granite", "qwen3_moe", "gpt2"):
        needs_transformers("5.27", "these models on the kernels")
    only_graphs(decode=(4,))
    engine, prompts = serve(MODELS[family](), **ON_DEVICE), [text(n, 2 + n) for n in range(3)]
    results = engine.generate_batch(prompts, 3, ignore_eos=True, logprobs=0)
    model, errors = MODELS[family]().float(), []
    for prompt, result in zip(prompts, results, strict=True):
        logits = stock(model, prompt + result.token_ids[:-1])[len(prompt) - 1 :]
        expected = logits.log_softmax(-1)[range(3), result.token_ids]
        errors += (torch.tensor([x.logprob for x in result.logprobs]) - expected).abs().tolist()
    # Rounding may send a row to another expert. A wrong position, mask or state costs about 1.
    assert np.quantile(errors, 0.75) < 0.05, errors
    assert [shape.rows for shape in replays[-2:]] == [4, 4]
    assert engine.support.fused_layers == fused_layers


def test_moved_text_in_graphs_gives_what_it_does_on_a_cpu(serve, only_graphs, replays):
    def moved(**options):
        engine = serve(MODELS["llama"](), recompute_ratio=0.3, **options)
        engine.warm(text(0, 70))
        return engine.generate([*text(1, 4), *text(0, 70)], 2)

    only_graphs(decode=(1,), prefill=(24,))
    actual, expected, unrepaired = moved(**ON_DEVICE), moved(), moved(recompute_strategy="none")
    assert [shape.scored_queries > 0 for shape in replays] == [True, False, False, False]
    assert actual.spans == expected.spans
    error, gain = (x.first_token_logits - expected.first_token_logits for x in (actual, unrepaired))
    assert error.abs().max() < 0.2 * gain.abs().max()


@pytest.mark.parametrize("fault", ["records a value of the host", "waits for the device"])
def test_a_model_that_cannot_be_captured_runs_eagerly_after_a_warning(
    serve, only_graphs, replays, fault
):
    def hook(module, inputs, out):
        if out.is_cuda and fault.startswith("waits"):
            out.sum().item()
        elif out.is_cuda and (positions := current_positions.get().positions)[0] > 20:
            return out * (1 + int(positions[0]) / 100)
        return out

    only_graphs(decode=(1,))
    (model := MODELS["llama"]()).model.norm.register_forward_hook(hook)
    reason = "differs from the eager pass" if fault.startswith("records") else "synchronizing"
    with pytest.warns(UserWarning, match=f"without CUDA graphs.*{reason}"):
        engine = serve(model, **ON_DEVICE)
    assert_near(MODELS["llama"]().float(), text(0, 5), engine.generate(text(0, 5), 2))
    assert engine.support.operations["cuda_graphs"].startswith("none: ")
    assert not replays


def test_verify_correctness_allows_rounding_but_not_damage(serve, monkeypatch):
    monkeypatch.setattr("kvboost.api.facade._CHECK_TEXT", "The tide came in")
    engine, store = serve(MODELS["llama"](), **ON_DEVICE), KVCacheManager.store
    assert engine.verify_correctness(3)

    def store_damaged(cache, kv, *policies):
        cache.storage.kv[:, 1].mul_(-4)
        return store(cache, kv, *policies)

    monkeypatch.setattr(KVCacheManager, "store", store_damaged)
    assert not engine.verify_correctness(3)


def test_teacher_forced_logits_outlive_later_replays(serve, only_graphs):
    only_graphs(decode=(4,))
    engine = serve(MODELS["llama"](num_hidden_layers=1), **ON_DEVICE)
    (logits,) = reply_logits(engine._client, [[30, 31]], [[32, 33]], GenerationMode.BASELINE, [b""])
    before = logits.clone()
    (output,) = follow_replies(
        engine._client, [[30, 31]], [[32, 33]], GenerationMode.BASELINE, [b""]
    )
    engine.generate([40, 41, 42], 1)
    assert torch.equal(torch.cat([*output.unsampled_logits]), before)
    assert before.is_cpu


def test_packed_weights_and_quantized_kv_from_disk(tmp_path, tokenizer):
    model = write_awq(MODELS["qwen2"]().float(), tokenizer, tmp_path)
    options = ON_DEVICE | {"disk_cache_dir": tmp_path / "kv", "kv_cache_bits": 8}
    with KVBoost.from_pretrained(tmp_path, **options) as engine:
        assert_near(model, text(0, 30), engine.generate(text(0, 30), 2))
        assert (engine.kernels, engine.support.fused_layers) == ("triton", 2)
    result = KVBoost.from_pretrained(tmp_path, **options).generate(text(0, 30), 1)
    assert_near(model, text(0, 30), result)
    assert result.cached_tokens == 29


def test_evicted_kv_returns_from_pinned_memory(serve):
    model = MODELS["llama"](num_hidden_layers=1)
    engine = serve(model, **ON_DEVICE | {"max_cache_bytes": 50 * 64, "max_host_bytes": "1MB"})
    first = engine.generate(text(0, 40), 1)
    engine.generate(text(1, 45), 1)
    again = engine.generate(text(0, 40), 1)
    assert (again.cached_tokens, again.exact) == (39, True)
    torch.testing.assert_close(
        again.first_token_logits, first.first_token_logits, atol=0.03, rtol=0
    )


def test_a_calibration_corrects_fused_layers_as_it_does_unfused_ones(serve, monkeypatch):
    def logits(calibrated_rows):
        core = serve(MODELS["llama"](), **ON_DEVICE)._client.core
        runner, generator = core.runner, torch.Generator().manual_seed(0)
        deltas = {
            name: tuple(0.3 * torch.randn(x, generator=generator) for x in ((4, m), (n, 4)))
            for name, (n, m) in runner.query_layers.items()
        }
        runner.calibration = as_adapter(deltas, runner.query_layers, runner.kernels, runner.device)
        (rows,) = dummy_batch(PassShape(6, 1), core.pool, 256, 100)
        return runner.run([replace(rows, calibrated_rows=calibrated_rows)], core.pool)[
            0
        ].logits.cpu()

    plain, fused = logits(0), logits(2)
    monkeypatch.setattr("kvboost.model.runner.batched.fuse_layers", lambda *_: 0)
    assert (fused - logits(2)).abs().max() < 0.1 * (fused - plain).abs().max()


def test_the_scoring_pass_of_cacheblend_exits_early(serve):
    model, prompt = MODELS["llama"](), [1, 2, *text(0, 70)]
    engine = serve(model, recompute_strategy="cacheblend", recompute_ratio=0.5, **ON_DEVICE)
    engine.warm(prompt[2:])
    result = engine.generate(prompt, 1)
    assert result.moved_tokens
    assert_near(model.float(), prompt, result)


def test_layers_stream_to_the_device(serve):
    model = MODELS["llama"](num_hidden_layers=3)
    engine = serve(model, weight_budget=least_budget(serve, model, **ON_DEVICE), **ON_DEVICE)
    assert_near(
        MODELS["llama"](num_hidden_layers=3).float(), text(0, 9), engine.generate(text(0, 9), 2)
    )
    assert (engine.support.streamed_layers, engine.support.fused_layers) == (3, 3)


def test_kv_spills_from_the_device(serve):
    engine = serve(MODELS["llama"](), **ON_DEVICE, kv_budget=50_000)
    assert_near(MODELS["llama"]().float(), text(0, 200), engine.generate(text(0, 200), 2))
    assert engine.support.operations["attention"] == "reference"


def test_an_audit_on_the_reference_kernels_equals_a_cpus(serve):
    prompts = [text(0, 120), [*text(1, 9), *text(0, 120)]]
    ours, cpus = (serve(device=x).audit(prompts, max_new_tokens=4).audited for x in ("cuda", "cpu"))
    assert ours.approximate == 1
    assert ours.reply_divergence == pytest.approx(cpus.reply_divergence, rel=0.05)
