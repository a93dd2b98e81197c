"""A calibration in the engine, against the stock model with the same correction."""

from functools import cache

import pytest
import torch
from safetensors.torch import save_file

from kvboost import ModelError, OptionError
from kvboost.api import client_of
from kvboost.api.replay import reply_logits
from kvboost.calibration.examples import Example, collect_examples
from kvboost.calibration.trainer import Trainer
from kvboost.model import ModelIdentity
from kvboost.model.layers.calibration import calibration_bytes
from kvboost.options import Generation, GenerationMode, Options
from scripts.small_models import small_model
from tests.families import least_budget
from tests.models import assert_as_stock, text, tiny_model
from tests.tools import needs_transformers

PASSAGE = text(0, 150)
PROMPT = text(1, 9) + PASSAGE + text(2, 20)
CPU = torch.device("cpu")


@cache
def model_of(family):
    if family in ("llama", "qwen2"):
        return tiny_model(family)
    needs_transformers("5.27", "these models on the kernels")
    return small_model(family)


@pytest.fixture
def calibrated(serve, tmp_path):
    """Makes a trainer with random corrections, and an engine with them and a warmed passage."""

    def make(family="llama", **options):
        model = model_of(family)
        trainer, chance = Trainer(model, CPU, torch.float32), torch.Generator().manual_seed(0)
        for x in (x for pair in trainer.corrections.values() for x in pair):
            x.data.copy_((torch.randn(x.shape, generator=chance) / 8).bfloat16())
        fingerprint = ModelIdentity(model, Options()).weights
        (path := tmp_path / "c").write_bytes(calibration_bytes(trainer.corrections, fingerprint, 0))
        engine = serve(model, calibration=path, **options)
        engine.warm(PASSAGE)
        return trainer, engine

    return make


@pytest.mark.parametrize("dtype", [None, "float32"])
def test_exact_requests_keep_their_bits_even_beside_approximate_ones(serve, calibrated, dtype):
    engine, plain = calibrated(dtype=dtype)[1], serve(model_of("llama"), dtype=dtype)
    plain.warm(PASSAGE)
    prompts = [PROMPT, PASSAGE + text(3, 5), text(4, 30)]
    moved, *exact = zip(
        *(x.generate_batch(prompts, 8, logprobs=0) for x in (engine, plain)), strict=True
    )
    assert (moved[0].first_token_logits - moved[1].first_token_logits).abs().max() > 0.01
    for ours, theirs in exact:
        assert (ours.exact, ours.cached_tokens) == (True, theirs.cached_tokens)
        assert torch.equal(ours.first_token_logits, theirs.first_token_logits)
        assert ours.token_ids == theirs.token_ids
        assert dtype or ours.logprobs == theirs.logprobs


def test_a_prompt_that_is_wholly_repaired_is_exact_and_uncorrected(calibrated):
    result = calibrated(recompute_ratio=1)[1].generate(PROMPT, 4)
    assert result.exact
    assert_as_stock(model_of("llama"), PROMPT, result)


@pytest.mark.parametrize("family", ["llama", "qwen2", "gemma4", "deepseek_v3", "gpt_oss", "phi3"])
def test_training_sees_what_the_engine_serves_and_gets_gradients(
    serve, calibrated, family, tmp_path
):
    trainer, engine = calibrated(family)
    generation, plain = Generation(6, ignore_eos=True), client_of(serve(model_of(family)))
    inputs = [PROMPT], [PASSAGE], generation, engine.options
    files = collect_examples(plain, *inputs, tmp_path, lambda *_: None)
    example = Example.load(files[0])
    reply = engine.generate(PROMPT, 6, "baseline", ignore_eos=True).token_ids
    mode = GenerationMode.CHUNK_KV_REUSE
    (logits,) = reply_logits(client_of(engine), [PROMPT], [reply], mode, [b""])
    served = example.targets.divergences(torch.cat([logits[:1].expand(19, -1), logits]))[-6:].mean()
    assert trainer.reply_divergence(example, True) == pytest.approx(float(served), rel=0.01)
    assert trainer.reply_divergence(example, False) != pytest.approx(float(served), rel=0.01)
    trainer._loss([example]).backward()
    assert all(b.grad.any() for _, b in trainer.corrections.values())


@pytest.mark.parametrize("family", ["llama", "gemma4"])
def test_fused_layers_give_the_bits_of_the_modules(serve, calibrated, family, monkeypatch):
    def logprobs(**options):
        engine = calibrated(family, dtype=None, **options)[1]
        results = engine.generate_batch([PROMPT, text(3, 40)], 5, logprobs=0, ignore_eos=True)
        return engine.support.fused_layers, [result.logprobs for result in results]

    fused, expected = logprobs()
    assert fused
    budget = least_budget(serve, model_of(family), dtype=None)
    assert logprobs(weight_budget=budget, max_step_tokens=7) == (
        fused,
        logprobs(weight_budget=budget)[1],
    )
    monkeypatch.setattr("kvboost.model.runner.batched.fuse_layers", lambda *_: 0)
    assert logprobs() == (0, expected)


def test_the_next_turn_over_approximate_kv_is_corrected_too(serve, calibrated):
    engine, logits = calibrated()[1], []
    for keeps_calibration in True, False:
        engine.reset_cache(), engine.warm(PASSAGE)
        prompt = PROMPT + engine.generate(PROMPT, 3).token_ids + text(3, 9)
        if not keeps_calibration:
            client_of(engine).runner.calibration = None
        logits.append(engine.generate(prompt, 1).first_token_logits)
    assert (logits[0] - logits[1]).abs().max() > 0.01


def test_a_file_that_is_not_this_models_is_refused(serve, calibrated, tmp_path):
    calibrated()
    fingerprint = ModelIdentity(model := model_of("llama"), Options()).weights
    with pytest.raises(ModelError, match="made for other weights"):
        serve(model_of("qwen2"), calibration=tmp_path / "c")
    save_file({"x": torch.ones(1)}, tmp_path / "weights")
    (tmp_path / "cut").write_bytes((tmp_path / "c").read_bytes()[:-9])
    wrong = {"model.layers.0.self_attn.q_proj": (torch.ones(2, 5), torch.ones(64, 2))}
    (tmp_path / "wrong").write_bytes(calibration_bytes(wrong, fingerprint, 0))
    for name, message in [
        ("weights", "not a file from"),
        ("cut", "does not load"),
        ("absent", "does not load"),
        ("wrong", "does not fit the model"),
    ]:
        with pytest.raises(ModelError, match=message):
            serve(model, calibration=tmp_path / name)
    with pytest.raises(OptionError, match="tensor_parallel cannot"):
        Options(calibration="c", tensor_parallel=2)
