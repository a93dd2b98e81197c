"""Lets a model prove that it can run as packed rows, and that its text can be moved.

The probe runs the model's own modules in float32 around surrogate matrices. So it takes a moment
for a model of any size, and rounding cannot hide a wrong mask or position.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from kvboost.kernels import Segment
from kvboost.kv import Pool
from kvboost.model.anatomy import Anatomy
from kvboost.model.attention import Site
from kvboost.model.listen import LISTENING, Unfit, listen
from kvboost.model.pooled import PooledRunner
from kvboost.model.rotary import Rotary, Scaling
from kvboost.model.runner import Rows
from kvboost.model.standins import packed_shadow
from kvboost.model.support import context_of
from kvboost.model.surrogate import CPU, Surrogate
from kvboost.model.trace import Trace
from kvboost.model.turning import Pair, find_turns

ROWS, SHIFT, FAR = 9, 300, 10_000
TOLERANCE = 1e-3  # of the largest logit


@torch.inference_mode()
def probe(model: Any, tiled: Anatomy | None = None) -> Anatomy:
    """Raises `Unfit`. Given what it found before, it tries whether layers can run in tiles."""
    try:
        with torch.autocast("cpu", enabled=False):
            anatomy = tiled or _study(model)
            _prove(model, anatomy, 3 if tiled else 0)
    except Unfit:
        raise
    except Exception as error:  # the model's own code, which may raise anything
        raise Unfit("its layers do not run on packed rows") from error
    for rotary in anatomy.rotaries.values():
        rotary.forget()
    return anatomy


def _study(model: Any) -> Anatomy:
    config = model.config.get_text_config(decoder=True)
    scaling = Scaling.of(config)
    context = int(context_of(config) * scaling.factor)
    modules = model.named_modules()
    rotaries = {name: Rotary(each, scaling.switch) for name, each in modules if Rotary.fits(each)}
    if scaling != Scaling() and not rotaries:
        raise Unfit("its rotation depends on a text's length in an unknown way")
    shadow = packed_shadow(model, LISTENING, Surrogate(), rotaries)[0]
    embedded = model.get_input_embeddings().num_embeddings
    tokens, shift = _texts(embedded)[0], min(SHIFT, min(context, scaling.switch) - ROWS)

    with Trace(shadow, ROWS) as trace:
        heard = listen(shadow, tokens, 0)
    if not heard.calls:
        raise Unfit("it does not use the attention interface of `transformers`")
    if len({call.keys.shape for call in heard.calls}) > 1:
        raise Unfit("its layers' keys differ in shape")
    heads, _, width = heard.calls[0].keys.shape

    def pair(length: int) -> Pair:
        near = listen(shadow, tokens, 0, length) if length else heard
        far = listen(shadow, tokens, shift, length)
        buffers = {name: each.frequencies(length) for name, each in rotaries.items()}
        return Pair(near.calls, far.calls, shift, buffers)

    reaches = {0, scaling.reach(context, context)}
    found = find_turns([pair(reach) for reach in sorted(reaches)]) if rotaries else None
    turns = found or [(None, None)] * len(heard.calls)
    rotates = rotaries or getattr(config, "rotary_dim", None)
    why_fixed = "its keys turn in an unknown way" if rotates else "its positions are not rotary"
    layers = trace.layers(len(heard.calls))
    return Anatomy(
        sites=[Site(c.scoring, order) for c, (_, order) in zip(heard.calls, turns, strict=True)],
        heads=heads,
        width=width,
        vocabulary=min(embedded, heard.logits.shape[-1]),
        context=context,
        scaling=scaling,
        rotaries=rotaries,
        turns=[turn for turn, _ in turns],
        why_fixed=None if found else why_fixed,
        layers=layers,
        chains=trace.chains(layers, width),
        whole=frozenset(trace.whole(layers)),
    )


def _prove(model: Any, anatomy: Anatomy, tile: int) -> None:
    """Two texts, one of them far into the context, are cut up and mixed, and must read as ever."""
    texts, end = _texts(anatomy.vocabulary), min(FAR, anatomy.context)
    own = {name: Rotary(model.get_submodule(name), 0).module for name in anatomy.rotaries}
    stock = packed_shadow(model, "eager", Surrogate(), own)[0]
    far = {"position_ids": torch.arange(end - ROWS, end)[None], "cache": _Far(end - ROWS)}
    expected = [stock(input_ids=texts[0], use_cache=False), stock(input_ids=texts[1], **far)]
    past = stock(input_ids=texts[0, :, :-1], use_cache=True).cache
    decoded = stock(input_ids=texts[0, :, -1:], cache=past).logits[0, -1]
    if not _agree(decoded, expected[0].logits[0, -1]):
        raise Unfit("it decodes otherwise than it reads")

    runner = PooledRunner(model, anatomy, Surrogate(), torch.float32, tile=tile)
    pool = Pool(runner.shape, 2 * ROWS * runner.shape.bytes, CPU)

    def rows(text: int, start: int, stop: int, logit_rows: int) -> Rows:
        index, reach = np.arange(start, stop), text * anatomy.scaling.reach(end, end)
        segment, first = Segment(text + 2 * np.arange(ROWS), index), text * (end - ROWS)
        return Rows(texts[text, 0, index].numpy(), first + index, segment, logit_rows, reach=reach)

    runner.compute([rows(1, 0, 2, 0), rows(0, 0, 5, 0)], pool)
    given = runner.compute([rows(0, 5, ROWS, 4), rows(1, 2, ROWS, 4)], pool)
    for output, whole in zip(given, expected, strict=True):
        logits = whole.logits[0, -4:, : anatomy.vocabulary]
        if output.logits is None or not _agree(output.logits, logits):
            raise Unfit("a row depends on more than its token, its position and attention")


def _agree(given: Tensor, expected: Tensor) -> bool:
    return bool((given - expected).abs().max() < TOLERANCE * expected.abs().max())


def _texts(vocabulary: int) -> Tensor:  # [2, 1, ROWS]
    """Away from both ends of the vocabulary, where special tokens are."""
    chance, third = torch.Generator().manual_seed(0), vocabulary // 3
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
