"""Runs the rows of all sequences in one pass, with attention straight from the pool."""

import inspect
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from kvboost.kernels import Layout, Segment, laid_out
from kvboost.kv import Pool, Shape
from kvboost.model.adapters import Adapter, current_adapters, shares_of
from kvboost.model.anatomy import Anatomy
from kvboost.model.attention import ATTENTION, Final, Reached, Site, Step, current_step, holding
from kvboost.model.rotary import current_lengths
from kvboost.model.runner import Output, Rows, Runner
from kvboost.model.standins import linears_of, packed_shadow
from kvboost.model.weights import Packer

EARLY_LAYER = 1  # the first whose KV depends on context


class PooledRunner(Runner):
    def __init__(self, model: Any, anatomy: Anatomy, packer: Packer, kv: torch.dtype) -> None:
        self.config = model.config.get_text_config(decoder=True)
        self.device, self.kernels, self._anatomy = packer.device, packer.kernels, anatomy
        self.shape = Shape(len(anatomy.sites), anatomy.heads, anatomy.width, kv)
        self.context, self.vocabulary = anatomy.context, anatomy.vocabulary
        self.why_fixed, self.scaling = anatomy.why_fixed, anatomy.scaling
        self._sites = [_on(self.device, site) for site in anatomy.sites]
        self._frequencies = lru_cache(8)(anatomy.frequencies)
        self._keeps_logits = "logits_to_keep" in inspect.signature(model.forward).parameters

        def made(name: str, layer: nn.Module) -> None:
            if self.kernels.is_native and name in anatomy.layers:
                own = list(linears_of(layer))
                for linear, matrix in zip(own, laid_out([x.matrix for x in own]), strict=True):
                    linear.matrix = matrix

        self._shadow, self.linears = packed_shadow(model, ATTENTION, packer, anatomy.rotaries, made)
        if self.kernels.is_native:
            from kvboost.model.fuse import fuse_layers  # needs the C extension

            self.fused_layers = fuse_layers(self._shadow, anatomy, self.kernels.name, self.shape)

    def frequencies(self, reach: int = 0) -> NDArray[np.float32]:
        return self._frequencies(reach)

    def _run(self, batch: Sequence[Rows], pool: Pool) -> list[Output]:
        passes: dict[tuple[bool, Adapter | None], list[int]] = {}
        for number, rows in sorted(enumerate(batch), key=lambda each: each[1].shallow):
            # An adapter can share a pass if its layers can tell its rows from the others.
            mixes = not rows.adapter or rows.adapter.deltas.keys() <= self._anatomy.whole
            passes.setdefault((rows.shallow, None if mixes else rows.adapter), []).append(number)
        outputs: dict[int, Output] = {}
        for (shallow, _), numbers in passes.items():
            run = self._run_shallow if shallow else self._run_deep
            outputs |= zip(numbers, run([batch[n] for n in numbers], pool), strict=True)
        return [outputs[number] for number in range(len(batch))]

    def _run_deep(self, batch: Sequence[Rows], pool: Pool) -> list[Output]:
        layout = Layout([rows.segment for rows in batch], self.shape.heads, self.device)
        pairs = zip(batch, layout.row_ends, strict=True)
        ends = [row for rows, end in pairs for row in range(end - rows.logit_rows, end)]
        final = self._final(batch, layout, ends)
        step = Step(self.kernels, pool.kv, layout, self._sites, final=final)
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
        layout = Layout([rows.segment for rows in batch], self.shape.heads, self.device)
        last = min(EARLY_LAYER, self.shape.layers - 1)
        values, slots = pool.kv[last, 1], self._tensor(layout.table[layout.base + layout.index])
        before = values[:, slots].float()
        with suppress(Reached):
            self._forward(batch, Step(self.kernels, pool.kv, layout, self._sites, last), [])
        change = (values[:, slots].float() - before).transpose(0, 1).flatten(1).cpu().numpy()
        squared = torch.from_numpy(np.square(change).sum(1))  # NumPy sums each row alike
        return [Output(None, each) for each in squared.split([len(r.tokens) for r in batch])]

    def _forward(self, batch: Sequence[Rows], step: Step, wanted: list[int]) -> Tensor:
        """The logits of the `wanted` rows: [wanted, vocabulary]."""
        tokens = np.concatenate([rows.tokens for rows in batch])
        positions = np.concatenate([rows.positions for rows in batch])
        lengths = None
        if any(rows.reach for rows in batch) or positions.max() >= self.scaling.switch:
            lengths = np.concatenate([self.scaling.lengths(r.reach, r.positions) for r in batch])
        adapters = shares_of([(rows.adapter, len(rows.tokens)) for rows in batch], self.device)
        kept = self._tensor(wanted)
        with (
            holding(current_step, step),
            holding(current_lengths, lengths),
            holding(current_adapters, adapters),
        ):
            logits: Tensor = self._shadow(
                input_ids=self._tensor(tokens)[None],
                position_ids=self._tensor(positions)[None],
                use_cache=False,
                **({"logits_to_keep": kept} if self._keeps_logits else {}),
            ).logits[0]
        return (logits if self._keeps_logits else logits[kept])[:, : self.vocabulary]


def _on(device: torch.device, site: Site) -> Site:
    sinks, order = (x if x is None else x.to(device) for x in (site.scoring.sinks, site.order))
    return Site(replace(site.scoring, sinks=sinks), order)
