"""Runs repair rows through vLLM's own model, with attention on KVBoost's kernels and pool."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from kvboost.cache.pool import KVPool
from kvboost.cache.spec import KVCacheSpec
from kvboost.kernels import AttentionParams, ReferenceKernels, kernels_for
from kvboost.kernels.devices import InputBuffers
from kvboost.model import ModelRunner
from kvboost.model.runner.forward_batch import ForwardBatch
from kvboost.model.runner.kv_mover import KVMover
from kvboost.step import Rows, RowsOutput, Segment

PROBE_TOKENS, PROBE_SHIFT = 8, 1000
PROBE_TOLERANCE = 0.1  # of the change that the shift makes in the keys. Rounding gives about 0.02

# Takes a layer's number, and its queries, keys and values, each [rows, heads, head_dim].
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]


class ServedModel(Protocol):
    """The model and the paged KV cache of the server that the connector runs in."""

    config: Any  # of `transformers`
    device: torch.device
    cache_spec: KVCacheSpec
    attention: list[AttentionParams]  # of each layer
    block_size: int
    context_length: int
    cannot_run_reason: str | None  # why `forward` cannot run the base model alone

    def forward(self, token_ids: Tensor, positions: Tensor, attend: Attend) -> None:
        """Run the base model on some rows, with `attend` in place of its attention and cache."""

    def write_kv(self, layer: int, key: Tensor, value: Tensor, vllm_slots: Tensor) -> None:
        """Write KV, [tokens, kv heads, head_dim], into the server's blocks."""


class RepairRunner(ModelRunner):
    """A runner that writes KV and reports attention scores. vLLM computes all logits."""

    def __init__(self, model: ServedModel) -> None:
        self._model, self.config, self.device = model, model.config, model.device
        self.cache_spec, self.context_length = model.cache_spec, model.context_length
        self.vocab_size, self.linears = model.config.vocab_size, {}
        self.kernels = _kernels_for(self.device, self.cache_spec.dtype)
        self._buffers = InputBuffers(self.device)
        self._frequencies = np.zeros((self.cache_spec.num_layers, 0), np.float32)
        self.cannot_move_reason = model.cannot_run_reason or self._find_rotation()

    def frequencies(self, rope_length: int = 0) -> list[NDArray[np.float32]]:
        return [self._frequencies]

    def movers(self, pool: KVPool, rope_length: int) -> list[KVMover]:
        movers = super().movers(pool, rope_length)
        if not self.kernels.is_triton:
            return movers
        from kvboost.model.runner.gpu import TritonMover  # which imports Triton

        return [TritonMover(**vars(mover)) for mover in movers]

    def compute(self, batch: Sequence[Rows], pool: KVPool) -> list[RowsOutput]:
        inputs, attended = ForwardBatch.fill(self._buffers, batch, self.cache_spec.kv_heads), []

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            attended.append(layer)
            q, k, v = (x.float().transpose(0, 1)[None] for x in (query, key, value))
            params = self._model.attention[layer]
            out = self.kernels.attend(q, k, v, pool.layers[layer], inputs.layout, params)
            return out[0].to(query.dtype)

        self._model.forward(inputs.token_ids, inputs.positions, attend)
        if sorted(attended) != list(range(len(pool.layers))):
            raise ValueError("the model does not call each of its attention layers once")
        return [
            RowsOutput(None, inputs.layout.scores_of(n).cpu() if x.segment.scored_queries else None)
            for n, x in enumerate(batch)
        ]

    def _find_rotation(self) -> str | None:
        """Find each layer's RoPE frequencies, or return why keys cannot be rotated.

        The config gives the frequencies. To check them, one text is prefilled at two positions, and
        the first keys are rotated to the second position. A layer whose keys are the same at both
        has no RoPE.
        """
        if (
            frequencies := _frequencies_of(self.config, self.cache_spec.layers[0].head_dim)
        ) is None:
            return "its config has no RoPE with fixed frequencies"
        spec, index = self.cache_spec, np.arange(PROBE_TOKENS)
        pool = KVPool(spec, 3 * PROBE_TOKENS * spec.bytes_per_token, self.device)
        tokens = np.random.default_rng(0).integers(self.vocab_size, size=PROBE_TOKENS)
        shifted = index + min(PROBE_SHIFT, self.context_length - PROBE_TOKENS)
        places = (index, index), (shifted, index + PROBE_TOKENS)
        self.run([Rows(tokens, at, Segment(slots, index), 0) for at, slots in places], pool)
        self._frequencies = np.tile(frequencies, (spec.num_layers, 1))
        for mover in self.movers(pool, 0):
            mover.move(index, index + 2 * PROBE_TOKENS, index, shifted)
        old, new, moved = (x.flatten(1) for x in pool.kv[:, 0].float().cpu().split(PROBE_TOKENS, 2))
        shift, error, rotation = (x.norm(dim=1) for x in (old - new, moved - new, moved - old))
        has_no_rope = shift < PROBE_TOLERANCE * rotation
        self._frequencies[has_no_rope.numpy()] = 0
        if (wrong := ~has_no_rope & ~(error < PROBE_TOLERANCE * shift)).any():
            return f"the keys of layer {int(wrong.int().argmax())} do not rotate as its config says"
        return "no layer has RoPE" if has_no_rope.all() else None


def _kernels_for(device: torch.device, dtype: torch.dtype) -> ReferenceKernels:
    """The pool has the dtype of vLLM's cache, so that it keeps the KV bit for bit."""
    if device.type == "cpu" and dtype != torch.bfloat16:
        return ReferenceKernels()
    return kernels_for(device, str(dtype).removeprefix("torch."))


def _frequencies_of(config: Any, head_dim: int) -> NDArray[np.float32] | None:
    rope = getattr(config, "rope_parameters", None) or {}
    kind = rope.get("rope_type")
    if kind == "default":
        dims = int(head_dim * rope.get("partial_rotary_factor", 1))
        frequencies = 1 / rope["rope_theta"] ** (torch.arange(0, dims, 2).float() / dims)
    elif kind in ("linear", "llama3", "yarn"):
        frequencies = ROPE_INIT_FUNCTIONS[kind](config)[0]
    else:
        return None
    return np.asarray(frequencies.cpu(), np.float32)
