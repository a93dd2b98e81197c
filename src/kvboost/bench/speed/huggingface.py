"""Hugging Face `transformers` as an engine under test."""

import functools
import time
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor
from transformers import DynamicCache, StaticCache

from kvboost.bench.speed.engines import EngineUnderTest, Run
from kvboost.bench.speed.workloads import Workload
from kvboost.model.compat import CACHE_NAME

# A prefix under this share of the prompt only slows `transformers`, which then needs a mask.
USEFUL_PREFIX = 0.05


class Transformers:
    """The unmodified model in a bare greedy loop, with or without a manual prefix cache.

    The cache is trimmed to the prompt, and copied for a batch, before timing starts.
    """

    family = "transformers"

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        cache: Literal["no", "dynamic", "static"],
        prefill: Callable[[str], list[tuple[Tensor, Tensor]]],
    ) -> None:
        """`prefill` returns each layer's keys and values for a text."""
        self.name = f"transformers, {str(model.dtype).removeprefix('torch.')}, {cache} cache"
        self.caches = cache != "no"
        self._model, self._tokenizer, self._kind, self._prefill = model, tokenizer, cache, prefill
        self._cache: Any = None
        self._cached = 0

    def supports(self, workload: Workload) -> bool:
        if not self.caches:
            return workload.timed == "first token"
        shared, _ = workload.best_prefix(self._tokenizer)
        return shared > USEFUL_PREFIX * self._ids(workload.prompts).shape[1]

    @torch.inference_mode()
    def prepare(self, workload: Workload) -> None:
        self._cache, self._cached = None, 0
        if not self.caches:
            return
        self._cached, text = workload.best_prefix(self._tokenizer)
        batch, length = self._ids(workload.prompts).shape
        self._cache = DynamicCache()
        if self._kind == "static":
            self._cache = StaticCache(self._model.config, length + workload.new_tokens)
        for number, pair in enumerate(self._prefill(text)):
            trimmed = (kv[:, :, : self._cached].to(self._model.dtype) for kv in pair)
            keys, values = (kv.repeat(batch, 1, 1, 1) for kv in trimmed)
            self._cache.update(keys, values, number)

    @torch.inference_mode()
    def run(self, workload: Workload) -> Run:
        ids = self._ids(workload.prompts)
        step = {CACHE_NAME: self._cache, "use_cache": self.caches, "logits_to_keep": 1}
        logits = self._model(ids[:, self._cached :], **step).logits
        first, tokens = logits[0, -1].float().cpu(), logits.argmax(-1)
        first_at = time.perf_counter()
        for _ in range(workload.new_tokens - 1):
            tokens = self._model(tokens, **step).logits.argmax(-1)
        self._tokenizer.decode(tokens[0].tolist())
        return Run(first_at, first, self._cached / ids.shape[1])

    def _ids(self, texts: tuple[str, ...]) -> Tensor:
        return torch.tensor(self._tokenizer(list(texts)).input_ids, device=self._model.device)


def transformers_peers(models: list[Any], tokenizer: Any) -> list[EngineUnderTest]:
    """Return an engine under test for each model and each kind of cache.

    The last model fills the caches of all, since prefill in bfloat16 can be very slow.
    """

    @functools.cache
    def prefill(text: str) -> list[tuple[Tensor, Tensor]]:
        ids, cache = torch.tensor([tokenizer.encode(text)]), DynamicCache()
        models[-1](ids.to(models[-1].device), logits_to_keep=1, **{CACHE_NAME: cache})
        layers: list[Any] = cache.layers
        return [(layer.keys, layer.values) for layer in layers]

    return [
        Transformers(model, tokenizer, kind, prefill)
        for model in models
        for kind in ("no", "dynamic", "static")
    ]
