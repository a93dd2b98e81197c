"""The one primitive: compute these rows, write their KV, and let each attend to its own past."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvboost.arrays import Ints
from kvboost.kernels import Layout, Segment, Twins, cpu_kernels
from kvboost.kv import Pool, Shape
from kvboost.model.attention import Final, Reached, Step
from kvboost.model.rotary import Rotary
from kvboost.model.shadow import shadow_of
from kvboost.model.support import WeightWatch

EARLY_LAYER = 1  # the first whose KV depends on context


@dataclass(frozen=True)
class Rows:
    """What one sequence asks of a step."""

    tokens: Ints
    positions: Ints
    segment: Segment
    logit_rows: int  # how many of its last rows want logits
    shallow: bool = False  # go only as far as the KV of EARLY_LAYER


@dataclass(frozen=True)
class Output:
    logits: Tensor | None  # [logit rows, vocabulary], on the CPU
    # Of watched rows, their squared attention summed over layers: [rows, kv heads, table]. Of
    # shallow rows, the squared change in their values at EARLY_LAYER: [rows].
    evidence: Tensor | None


class Runner:
    def __init__(
        self, model: Any, device: torch.device, dtype: str | None, consume: bool = False
    ) -> None:
        self.config = config = model.config
        self.device = device
        self.context: int = config.max_position_embeddings
        self.vocabulary: int = model.get_input_embeddings().num_embeddings
        self.kernels = cpu_kernels() if device.type == "cpu" and dtype != "float32" else Twins()

        weights: torch.dtype = getattr(torch, dtype) if dtype else model.dtype
        on_twins = type(self.kernels) is Twins
        keeps_own = dtype == "float32" or (on_twins and weights == torch.float16)
        self.shape = Shape(
            layers=config.num_hidden_layers,
            heads=config.num_key_value_heads,
            width=model.model.layers[0].self_attn.head_dim,
            dtype=weights if keeps_own else torch.bfloat16,
        )
        self._weights = None if consume else WeightWatch(model)
        self._rotary = Rotary(model.model.rotary_emb, device)
        self.frequencies = self._rotary.frequencies.numpy()
        place = partial(_place, device=device, dtype=weights, on_twins=on_twins)
        self._shadow = shadow_of(model, self.kernels, self._rotary, place, consume)
        self.fused_layers = 0
        if not on_twins:
            from kvboost.model.fuse import fuse_layers  # needs the C extension

            self.fused_layers = fuse_layers(self._shadow, self.kernels.name, self.shape)
        # glibc keeps freed memory in proportion to the largest block that it has seen freed, up to
        # 32 MiB. Without this it returns each layer's activations to the system, a fifth of a read.
        torch.empty(31 << 20, dtype=torch.uint8)

    @torch.inference_mode()
    def run(self, batch: Sequence[Rows], pool: Pool) -> list[Output]:
        """A sequence's shallow rows see its others of the same batch, but not the reverse."""
        if self._weights:
            self._weights.check()
        deep = iter(self._run_deep([rows for rows in batch if not rows.shallow], pool))
        shallow = iter(self._run_shallow([rows for rows in batch if rows.shallow], pool))
        return [next(shallow if rows.shallow else deep) for rows in batch]

    def _run_deep(self, batch: Sequence[Rows], pool: Pool) -> list[Output]:
        if not batch:
            return []
        layout = Layout([rows.segment for rows in batch], self.shape.heads, self.device)
        pairs = zip(batch, layout.row_ends, strict=True)
        ends = [row for rows, end in pairs for row in range(end - rows.logit_rows, end)]
        step = Step(self.kernels, pool.kv, layout, final=self._final(batch, layout, ends))
        logits = self._forward(batch, step, ends).cpu().split([rows.logit_rows for rows in batch])
        return [
            Output(
                logits[number] if rows.logit_rows else None,
                layout.mass_of(number) if rows.segment.watched else None,
            )
            for number, rows in enumerate(batch)
        ]

    def _final(self, batch: Sequence[Rows], layout: Layout, ends: list[int]) -> Final | None:
        """None if the last layer may as well run all the rows."""
        if (
            not self.fused_layers
            or layout.line_ends[-1]
            or layout.rows < 4 * max(len(batch), len(ends))
        ):
            return None
        wanting = [(rows.segment, rows.logit_rows) for rows in batch if rows.logit_rows]
        lasts = [Segment(each.table, each.index[-count:]) for each, count in wanting]
        return Final(ends, Layout(lasts, self.shape.heads, self.device) if lasts else None)

    def _run_shallow(self, batch: Sequence[Rows], pool: Pool) -> list[Output]:
        if not batch:
            return []
        layout = Layout([rows.segment for rows in batch], self.shape.heads, self.device)
        last = min(EARLY_LAYER, self.shape.layers - 1)
        values, slots = pool.kv[last, 1], self._tensor(layout.table[layout.base + layout.index])
        before = values[:, slots].float()
        with suppress(Reached):
            self._forward(batch, Step(self.kernels, pool.kv, layout, last), [])
        change = (values[:, slots].float() - before).transpose(0, 1).flatten(1).cpu().numpy()
        squared = torch.from_numpy(np.square(change).sum(1))  # NumPy sums each row alike
        return [Output(None, each) for each in squared.split([len(r.tokens) for r in batch])]

    def _forward(self, batch: Sequence[Rows], step: Step, wanted: list[int]) -> Tensor:
        """The logits of the `wanted` rows: [wanted, vocabulary]."""
        tokens = np.concatenate([rows.tokens for rows in batch])
        positions = np.concatenate([rows.positions for rows in batch])
        self._rotary.reach(int(positions.max()))
        with step.entered():
            logits: Tensor = self._shadow(
                input_ids=self._tensor(tokens)[None],
                position_ids=self._tensor(positions)[None],
                logits_to_keep=self._tensor(wanted),
                use_cache=False,
            ).logits
        return logits[0]

    @torch.inference_mode()
    def move(self, pool: Pool, source: Ints, target: Ints, old: Ints, new: Ints) -> None:
        """Copy KV between slots, as if read at positions `new` instead of `old`."""
        self.kernels.move(pool.kv, source, target, *self._rotary.turn(old, new))

    @torch.inference_mode()
    def sum_groups(
        self, pool: Pool, slots: Ints, positions: Ints, groups: Ints, count: int
    ) -> Tensor:
        """The KV of each of `count` groups, summed with its keys unrotated."""
        sums = pool.kv.new_zeros((*pool.kv.shape[:3], count, self.shape.width), dtype=torch.float32)
        angles = self._rotary.turn(np.zeros_like(positions), positions)
        self.kernels.sum_groups(pool.kv, slots, groups, *angles, sums)
        return sums  # [layers, 2, kv heads, groups, width]

    @torch.inference_mode()
    def shift_groups(
        self, pool: Pool, slots: Ints, positions: Ints, groups: Ints, shifts: Tensor
    ) -> None:
        """Add to each slot its group's shift, which is laid out as a sum is."""
        angles = self._rotary.turn(np.zeros_like(positions), positions)
        self.kernels.shift_groups(pool.kv, slots, groups, *angles, shifts)

    def _tensor(self, values: Ints | list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self.device)


def _place(weight: Tensor, device: torch.device, dtype: torch.dtype, on_twins: bool) -> Tensor:
    weight = weight.to(device, dtype)
    if device.type != "cpu":
        return weight
    if on_twins:  # PyTorch's 16-bit products are several times slower on most CPUs
        return weight.float()
    if dtype in (torch.bfloat16, torch.float16):
        return weight
    narrow = weight.bfloat16()  # a 16-bit checkpoint that was loaded wide loses nothing
    return narrow if torch.equal(narrow.to(dtype), weight) else weight.float()
