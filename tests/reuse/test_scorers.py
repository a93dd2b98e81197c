import numpy as np
import pytest
import torch
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from kvboost import TokenKind
from kvboost.kernels import ReferenceKernels
from kvboost.model.compat import CACHE_NAME
from tests.models import assert_as_stock, text, tiny_model
from tests.reuse.test_repair import HEADER, QUESTION, A, B, positions

PROMPT = [*HEADER, *B, *A, *QUESTION]


def second_layer_values(model, tokens):
    with torch.inference_mode():
        return model(torch.tensor([tokens]))[CACHE_NAME].layers[1].values[0]


@pytest.mark.parametrize(("dtype", "slack"), [("float32", 0), (None, 2)])
@pytest.mark.parametrize(
    ("strategy", "seams"), [("cacheblend", []), ("selective", [*range(5, 15), *range(115, 125)])]
)
def test_the_values_that_deviate_most_are_repaired(serve, model, strategy, seams, dtype, slack):
    engine = serve(
        recompute_strategy=strategy, recompute_overlap=10, dtype=dtype, max_step_tokens=50
    )
    engine.warm(A + B)
    stored = second_layer_values(model, A + B).roll(len(B), 1)
    deviation = (second_layer_values(model, PROMPT)[:, 5:215] - stored).square().sum((0, 2))
    deviation[[position - 5 for position in seams]] = torch.inf
    expected = set((deviation.topk(32).indices + 5).tolist())
    repaired = positions(engine.generate(PROMPT, 1), TokenKind.REPAIRED)
    assert len(repaired) == 32
    assert len(repaired - expected) <= slack


def test_cacheblend_leaves_the_first_two_layers_as_a_full_prefill_has_them(serve):
    model = tiny_model(num_hidden_layers=2)
    engine = serve(model, recompute_strategy="cacheblend")
    engine.warm(A + B)
    result = engine.generate(PROMPT, 6)
    assert result.moved_tokens == 178
    assert_as_stock(model, PROMPT, result)


@pytest.mark.parametrize("strategy", ["auto", "selective", "cacheblend"])
def test_no_strategy_makes_a_hidden_full_pass(serve, monkeypatch, strategy):
    model = tiny_model(num_hidden_layers=24, max_position_embeddings=2048)
    engine, passage = serve(model, recompute_strategy=strategy), (A + B) * 5
    engine.warm(passage)
    rows, attend = [], ReferenceKernels.attend
    monkeypatch.setattr(
        ReferenceKernels, "attend", lambda *given: rows.append(given[5].rows) or attend(*given)
    )
    result = engine.generate([*HEADER, *passage, *QUESTION], 1)
    choosing = sum(rows) / 24 - (result.prompt_tokens - result.cached_tokens)
    assert 0 < choosing < 0.05 * result.prompt_tokens


def test_unrepaired_kv_gains_the_mean_drift_of_its_spans_repaired_rows(serve, model):
    """The second layer's repaired KV is a full prefill's, so the stock model gives the drift."""
    engine = serve(max_step_tokens=13)
    engine.warm(A + B)
    result = engine.generate(PROMPT, 1)
    cache, prompt = engine._client.core.cache, np.array(PROMPT, np.int32)
    slots = cache.index.extend_prefix(b"", prompt, cache.index.exact_prefix(b"", prompt)).slots
    held = cache.storage.kv[1][:, :, slots]

    def read(tokens, first_position):
        places = torch.arange(len(tokens))[None] + first_position
        layer = model(torch.tensor([tokens]), position_ids=places)[CACHE_NAME].layers[1]
        return torch.cat([layer.keys, layer.values])

    def turned(kv, places):
        cos, sin = model.model.rotary_emb(kv, torch.tensor([places]))
        return torch.cat([apply_rotary_pos_emb(kv[:1], kv[:1], cos, sin)[1], kv[1:]])

    span = set(range(115, 215))  # A, which was read at the start of a text
    samples = sorted(positions(result, TokenKind.REPAIRED) & span - set(range(119)))
    receivers = sorted(positions(result, TokenKind.MOVED) & span)
    moved = torch.nn.functional.pad(read(A, 115), (0, 0, 115, 20))
    drift = turned((read(PROMPT, 0) - moved)[:, :, samples], [-each for each in samples])
    mean = drift.sum(2, keepdim=True) / (len(samples) + 2)
    shift = turned(mean.expand(-1, -1, len(receivers), -1), receivers)
    assert shift.abs().max() > 0.1
    torch.testing.assert_close(
        held[:, :, receivers], moved[:, :, receivers] + shift, atol=1e-3, rtol=0
    )


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_what_a_new_tokens_slot_held_before_changes_no_score_and_warns_of_nothing(serve):
    def repaired(leftover):
        engine = serve(recompute_strategy="cacheblend", max_cache_bytes="1MB")
        with torch.inference_mode():
            for layer in engine._client.core.cache.storage.layers:
                layer.fill_(leftover)
        engine.warm(A + B)
        return engine.generate([*HEADER, *B, *text(9, 30), *A, *QUESTION], 1).spans

    assert repaired(3e38) == repaired(0)
