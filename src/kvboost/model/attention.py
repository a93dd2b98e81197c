"""The attention function that the shadow's modules call."""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers import AttentionInterface

from kvboost.kernels import Layout, Twins

ATTENTION = "kvboost"


@dataclass(frozen=True)
class Step:
    kernels: Twins
    kv: Tensor  # [layers, 2, kv heads, slots, width]
    layout: Layout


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
    return step.kernels.attend(query, key, value, layer, step.layout, scaling, sliding_window), None


AttentionInterface.register(ATTENTION, _attend)
