"""Trains the corrections, so that rows over approximate KV predict what a full prefill does.

Gradients pass through the rows of the question and the reply alone. The KV before them is fixed.
"""

import io
import math
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvboost.cache.pool import KVPool
from kvboost.calibration.examples import Example, Report
from kvboost.calibration.files import write_whole
from kvboost.kernels import AttentionParams, Layout, Matrix, ReferenceKernels, Segment
from kvboost.model import Adapter
from kvboost.model.layers.weights import Packer
from kvboost.model.probe.probe import probe
from kvboost.model.runner.batched import BatchedRunner
from kvboost.step import Rows

RANK, BATCH_SIZE = 16, 2
LEARNING_RATE, WARM_UP_STEPS, MAX_GRADIENT_NORM = 6e-4, 10, 1.0
QUESTION_WEIGHT = 2  # of the loss along the question and the reply, beside that along the reply
CHECKPOINT_STEPS = 10


class _DifferentiableKernels(ReferenceKernels):
    """Attends to a copy of the pool's layer with the rows' KV in it, as autograd needs."""

    def __init__(self) -> None:
        self.written: dict[int, Tensor] = {}  # by the id of the pool's layer

    def attend(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        layer: Tensor,
        layout: Layout,
        params: AttentionParams,
    ) -> Tensor:
        if k is not None and v is not None:
            fresh = torch.cat([k, v])[: len(layer)]
            self.written[id(layer)] = layer.float().index_copy(2, layout.written, fresh)
        return super().attend(q, None, None, self.written[id(layer)], layout, params)


class Trainer:
    """Runs a second patched copy of the model, on PyTorch's kernels."""

    def __init__(self, model: Any, device: torch.device, kv_dtype: torch.dtype) -> None:
        self._kernels = _DifferentiableKernels()
        packer = Packer(self._kernels, device, None)
        self._runner = BatchedRunner(model, probe(model), packer, kv_dtype)
        generator = torch.Generator().manual_seed(0)
        self.corrections = {
            name: (
                (torch.randn(RANK, inputs, generator=generator) / inputs**0.5).to(device),
                torch.zeros(outputs, RANK, device=device),
            )
            for name, (outputs, inputs) in self._runner.query_layers.items()
        }
        self._parameters = [x.requires_grad_() for pair in self.corrections.values() for x in pair]
        deltas = {
            name: (Matrix(a, None, *a.shape), Matrix(b, None, *b.shape))
            for name, (a, b) in self.corrections.items()
        }
        self._adapter = Adapter(b"", None, self._kernels, deltas)

    def train(self, files: Sequence[Path], epochs: int, checkpoint: Path, report: Report) -> None:
        """Train on the examples in `files`, from `checkpoint` on if that exists."""
        chance = random.Random(0)
        order = [file for _ in range(epochs) for file in chance.sample(files, len(files))]
        steps, first = math.ceil(len(order) / BATCH_SIZE), 0
        optimizer = torch.optim.AdamW(self._parameters, betas=(0.9, 0.99), weight_decay=0)
        if checkpoint.exists():
            first, values, state = torch.load(checkpoint, weights_only=True)
            optimizer.load_state_dict(state)
            for parameter, value in zip(self._parameters, values, strict=True):
                parameter.data.copy_(value)
        for step in range(first, steps):
            report(f"training, step {step + 1} of {steps}", step / steps)
            share = min((step + 1) / WARM_UP_STEPS, 1) * (1 - step / steps)
            optimizer.param_groups[0]["lr"] = share * LEARNING_RATE
            optimizer.zero_grad()
            batch = [Example.load(x) for x in order[step * BATCH_SIZE :][:BATCH_SIZE]]
            torch.autograd.backward(self._loss(batch), inputs=self._parameters)
            torch.nn.utils.clip_grad_norm_(self._parameters, MAX_GRADIENT_NORM)
            optimizer.step()
            if (step + 1) % CHECKPOINT_STEPS == 0 or step + 1 == steps:
                saved = step + 1, [x.detach() for x in self._parameters], optimizer.state_dict()
                torch.save(saved, buffer := io.BytesIO())
                write_whole(checkpoint, buffer.getvalue())

    @torch.no_grad()
    def reply_divergence(self, example: Example, corrected: bool) -> float:
        """Return the mean KL divergence along an example's reply."""
        (divergences,) = self._divergences([example], self._adapter if corrected else None)
        return float(divergences[-example.reply_length :].mean())

    def _loss(self, batch: Sequence[Example]) -> Tensor:
        losses = [
            x[-example.reply_length :].mean() + QUESTION_WEIGHT * x.mean()
            for example, x in zip(batch, self._divergences(batch, self._adapter), strict=True)
        ]
        return torch.stack(losses).mean()

    def _divergences(self, batch: Sequence[Example], adapter: Adapter | None) -> list[Tensor]:
        """Run the examples in one pass, and return the KL divergence after each of their tokens."""
        runner, spec, rows, at = self._runner, self._runner.cache_spec, [], 0
        lengths = [example.kv.shape[3] + len(example.tokens) for example in batch]
        pool = KVPool(spec, sum(lengths) * spec.bytes_per_token, runner.device)
        for example, length in zip(batch, lengths, strict=True):
            slots, start, at = np.arange(at, at + length), example.kv.shape[3], at + length
            pool.write(slots[:start], example.kv.numpy().view(spec.numpy_dtype))
            positions, tokens = np.arange(start, length), example.tokens.numpy()
            prompt_length = length + 1 - example.reply_length
            rope_length = runner.scaling.rope_length(prompt_length, prompt_length)
            segment = Segment(slots, positions)
            rows.append(Rows(tokens, positions, segment, len(tokens), False, adapter, rope_length))
        outputs = runner.compute(rows, pool)
        self._kernels.written.clear()
        return [
            example.targets.divergences(output.logits.cpu())
            for example, output in zip(batch, outputs, strict=True)
            if output.logits is not None
        ]
