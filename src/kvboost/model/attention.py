"""The attention function that the shadow's modules call."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from kvboost.kernels import Layout, Twins

ATTENTION = "kvboost"


class Reached(Exception):
    """Leaves the model's own loop over layers, once a step's last layer has its KV."""


@dataclass(frozen=True)
class Final:
    """The rows that want logits. Of the others, the model's last layer need give only the KV."""

    rows: list[int]
    layout: Layout | None  # of those rows alone, if there are any


@dataclass(frozen=True)
class Step:
    kernels: Twins
    kv: Tensor  # [layers, 2, kv heads, slots, width]
    layout: Layout
    last_layer: int | None = None
    final: Final | None = None

    @contextmanager
    def entered(self) -> Iterator[None]:
        token = current_step.set(self)
        try:
            with torch.autocast(self.kv.device.type, enabled=False):  # not the caller's
                yield
        finally:
            current_step.reset(token)


# Not a keyword argument, as some families drop those on the way down.
current_step: ContextVar[Step] = ContextVar("current_step")


def _attend(
    module: Any,
    query: Tensor,  # [1, heads, rows, width]
    key: Tensor,  # [1, kv heads, rows, width]
    value: Tensor,
    attention_mask: None,
    *,
    scaling: float,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    step = current_step.get()
    layer = step.kv[module.layer_idx]
    if module.layer_idx == step.last_layer:
        step.kernels.write(key, value, layer, step.layout)
        raise Reached
    return step.kernels.attend(query, key, value, layer, step.layout, scaling, sliding_window), None


AttentionInterface.register(ATTENTION, _attend)
