"""Lets a model prove that it can run as packed rows, and that its text can be moved.

The probe runs the model's own modules in float32 around surrogate matrices. So it takes a moment
for a model of any size, and rounding cannot hide a wrong mask or position.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from kvboost.cache.pool import KVPool
from kvboost.kernels import Segment
from kvboost.model.layers.attention import AttentionLayerSpec
from kvboost.model.layers.replacements import patched_copy
from kvboost.model.layers.rope import Rotary
from kvboost.model.probe.attention_trace import LISTENING, Unsupported, listen
from kvboost.model.probe.dummy_weights import CPU, DummyWeights
from kvboost.model.probe.module_trace import Trace
from kvboost.model.probe.rope_layout import Pair, find_turns
from kvboost.model.runner.base import Rows
from kvboost.model.runner.batched import BatchedRunner
from kvboost.model.spec import ModelSpec
from kvboost.model.support import context_of
from kvboost.rope import RopeScaling

ROWS, SHIFT, FAR = 9, 300, 10_000
TOLERANCE = 1e-3  # of the largest logit


@torch.inference_mode()
def probe(model: Any, tiled: ModelSpec | None = None) -> ModelSpec:
    """Raises `Unsupported`. Given an earlier result, it tries whether layers can run in tiles."""
    try:
        with torch.autocast("cpu", enabled=False):
            spec = tiled or _study(model)
            _prove(model, spec, 3 if tiled else 0)
    except Unsupported:
        raise
    except Exception as error:  # the model's own code, which may raise anything
        raise Unsupported("its layers do not run on packed rows") from error
    for rotary in spec.rotaries.values():
        rotary.forget()
    return spec


def _study(model: Any) -> ModelSpec:
    config = model.config.get_text_config(decoder=True)
    scaling = RopeScaling.of(config)
    context = int(context_of(config) * scaling.factor)
    modules = model.named_modules()
    rotaries = {
        name: Rotary(each, scaling.threshold) for name, each in modules if Rotary.fits(each)
    }
    if scaling != RopeScaling() and not rotaries:
        raise Unsupported("its rotation depends on a text's length in an unknown way")
    shadow = patched_copy(model, LISTENING, DummyWeights(), rotaries)[0]
    embedded = model.get_input_embeddings().num_embeddings
    tokens, shift = _texts(embedded)[0], min(SHIFT, min(context, scaling.threshold) - ROWS)

    with Trace(shadow, ROWS) as trace:
        heard = listen(shadow, tokens, 0)
    if not heard.calls:
        raise Unsupported("it does not use the attention interface of `transformers`")
    if len({call.keys.shape for call in heard.calls}) > 1:
        raise Unsupported("its layers' keys differ in shape")
    heads, _, width = heard.calls[0].keys.shape

    def pair(length: int) -> Pair:
        near = listen(shadow, tokens, 0, length) if length else heard
        far = listen(shadow, tokens, shift, length)
        buffers = {name: each.frequencies(length) for name, each in rotaries.items()}
        return Pair(near.calls, far.calls, shift, buffers)

    reaches = {0, scaling.rope_length(context, context)}
    found = find_turns([pair(rope_length) for rope_length in sorted(reaches)]) if rotaries else None
    turns = found or [(None, None)] * len(heard.calls)
    rotates = rotaries or getattr(config, "rotary_dim", None)
    cannot_move_reason = (
        "its keys turn in an unknown way" if rotates else "its positions are not rotary"
    )
    layers = trace.layers(len(heard.calls))
    return ModelSpec(
        sites=[
            AttentionLayerSpec(c.scoring, order)
            for c, (_, order) in zip(heard.calls, turns, strict=True)
        ],
        heads=heads,
        width=width,
        vocab_size=min(embedded, heard.logits.shape[-1]),
        context_length=context,
        scaling=scaling,
        rotaries=rotaries,
        turns=[turn for turn, _ in turns],
        cannot_move_reason=None if found else cannot_move_reason,
        layers=layers,
        chains=trace.chains(layers, width),
        whole=frozenset(trace.whole(layers)),
    )


def _prove(model: Any, spec: ModelSpec, tile: int) -> None:
    """Two texts, one of them far into the context, are cut up and mixed, and must read as ever."""
    texts, end = _texts(spec.vocab_size), min(FAR, spec.context_length)
    own = {name: Rotary(model.get_submodule(name), 0).module for name in spec.rotaries}
    stock = patched_copy(model, "eager", DummyWeights(), own)[0]
    far = {"position_ids": torch.arange(end - ROWS, end)[None], "cache": _Far(end - ROWS)}
    expected = [stock(input_ids=texts[0], use_cache=False), stock(input_ids=texts[1], **far)]
    past = stock(input_ids=texts[0, :, :-1], use_cache=True).cache
    decoded = stock(input_ids=texts[0, :, -1:], cache=past).logits[0, -1]
    if not _agree(decoded, expected[0].logits[0, -1]):
        raise Unsupported("it decodes otherwise than it reads")

    runner = BatchedRunner(model, spec, DummyWeights(), torch.float32, tile=tile)
    pool = KVPool(runner.cache_spec, 2 * ROWS * runner.cache_spec.bytes_per_token, CPU)

    def rows(text: int, start: int, stop: int, logit_rows: int) -> Rows:
        index, rope_length = np.arange(start, stop), text * spec.scaling.rope_length(end, end)
        segment, first = Segment(text + 2 * np.arange(ROWS), index), text * (end - ROWS)
        return Rows(
            texts[text, 0, index].numpy(),
            first + index,
            segment,
            logit_rows,
            rope_length=rope_length,
        )

    runner.compute([rows(1, 0, 2, 0), rows(0, 0, 5, 0)], pool)
    given = runner.compute([rows(0, 5, ROWS, 4), rows(1, 2, ROWS, 4)], pool)
    for output, whole in zip(given, expected, strict=True):
        logits = whole.logits[0, -4:, : spec.vocab_size]
        if output.logits is None or not _agree(output.logits, logits):
            raise Unsupported("a row depends on more than its token, its position and attention")


def _agree(given: Tensor, expected: Tensor) -> bool:
    return bool((given - expected).abs().max() < TOLERANCE * expected.abs().max())


def _texts(vocab_size: int) -> Tensor:  # [2, 1, ROWS]
    """Away from both ends of the vocabulary, where special tokens are."""
    chance, third = torch.Generator().manual_seed(0), vocab_size // 3
    return torch.randint(third, 2 * third + 1, (2, 1, ROWS), generator=chance, device=CPU)


class _Far(DynamicCache):
    """Empty, but claims a long past: a model that takes positions from there gives itself away."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self._length = length

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._length

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return 0
