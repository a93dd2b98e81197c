"""What must hold for a model of any family, with the stock model as the oracle."""

import re
from dataclasses import replace
from statistics import median

import numpy as np
import pytest
import torch

from kvboost import GenerationMode, OptionError
from kvboost.api.replay import run_untracked
from kvboost.cache.pool import KVPool
from kvboost.kernels import Segment
from kvboost.options import Generation
from kvboost.step import Rows, StateRows
from tests.bounds import assert_error_within_bound, in_bfloat16
from tests.models import assert_no_leak, text


@torch.inference_mode()
def stock(model, ids):
    return model(torch.tensor([ids]), use_cache=False).logits[0].float()


def check_family(model, engine):
    """The texts are far longer than the windows of the small models."""
    runner = engine._client.runner
    rounds = runner.cache_spec.dtype != torch.float32
    spread, errors, stock_errors = stock(model, text(9, 50)).std(), [], []
    rounded_model = in_bfloat16(model) if rounds else None

    def as_stock(prompt, result, reused=0):
        logits = stock(model, prompt + result.token_ids[:-1])[len(prompt) - 1 :]
        logits = logits[:, : runner.vocab_size]
        first = (result.first_token_logits - logits[0]).abs()
        chosen = logits.log_softmax(-1)[range(len(logits)), result.token_ids]
        later = (torch.tensor([each.logprob for each in result.logprobs]) - chosen).abs()
        if rounds:
            rounded = stock(rounded_model, prompt)[-1, : runner.vocab_size]
            errors.append(float(first.mean() / spread))
            stock_errors.append(float((rounded - logits[0]).abs().mean() / spread))
        assert rounds or max(first.max(), later.max()) < 3e-3 * spread + 2e-6, (
            first.max(),
            later.max(),
        )
        assert result.exact
        assert result.cached_tokens >= reused

    settings = {"max_new_tokens": 4, "ignore_eos": True, "logprobs": 0}
    exactly = settings | {"mode": "prefix_cache"}
    prompt = text(0, 150)
    as_stock(prompt, cold := engine.generate(prompt, **exactly))
    as_stock(prompt, engine.generate(prompt, **exactly), reused=149)
    following = prompt + cold.token_ids + text(1, 20)
    batch = [following, prompt[:140] + text(2, 9), text(3, 1), text(4, 60)]
    reused = 153, 128 if runner.needs_snapshots else 140, 0, 0
    for own in zip(batch, engine.generate_batch(batch, **exactly), reused, strict=True):
        as_stock(*own)

    shifted = text(5, 7) + prompt + text(6, 20)
    if runner.cannot_move_reason:
        as_stock(shifted, engine.generate(shifted, **settings))
    else:
        generation = Generation(mode=GenerationMode.CHUNK_KV_REUSE, **settings)
        everything = replace(engine.options, recompute_ratio=1.0)
        repaired = run_untracked(engine._client, shifted, generation, b"", everything)
        as_stock(shifted, repaired)
        assert repaired.repaired_tokens >= 150
        assert engine.generate(text(7, 9) + prompt + text(8, 20), 1).moved_tokens > 100
        check_rotation(runner, 0.1 if rounds else 1e-3)
    if rounds:
        # KV in 16 bits may send a token to another expert, which moves its logits far.
        assert_error_within_bound(median(errors), median(stock_errors))
        assert median(errors) < 0.1, errors  # a ceiling, for a family that rounds badly in stock
    assert_no_leak(engine)


def check_rotation(runner, tolerance, rope_length=0, new=41):
    """A text that is read alone has the same KV anywhere, in every layer, but for the rotation."""
    spec, places = runner.cache_spec, np.arange(20)
    budget = 60 * spec.bytes_per_token + spec.bytes_per_state
    pool = KVPool(spec, budget, runner.device, num_states=1)
    for slots, start in ((places, 3), (places + 20, new)):
        segment = Segment(slots, places, state=StateRows(-1, np.full(20, -1)))
        runner.run(
            [Rows(np.array(text(0, 20)), places + start, segment, 0, rope_length=rope_length)], pool
        )
    # With a norm after RoPE, only the first layer's KV is the same anywhere.
    is_relative = all(layer.key_scale is None for layer in runner._attention_layers)
    for mover in runner.movers(pool, rope_length):
        mover.move(places, places + 40, places + 3, places + new)
        original, fresh, moved = mover.kv.float().split(20, 3)
        layers = slice(None if spec.dtype == torch.float32 and is_relative else 1)
        assert (moved - fresh)[layers].abs().max() < tolerance * fresh.abs().max()
        assert (original - fresh)[:, 0].abs().max() > 0.1 * fresh[:, 0].abs().max()


def least_budget(serve, model, **options):
    """Return the smallest `weight_budget` that the engine accepts for this model."""
    with pytest.raises(OptionError, match="two buffers of one layer") as refusal:
        serve(model, weight_budget=1, **options)
    return int(re.search(r"take ([\d,]+) bytes", str(refusal.value))[1].replace(",", ""))
