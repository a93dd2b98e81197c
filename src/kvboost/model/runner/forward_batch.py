"""The inputs of one forward pass, as views of buffers that outlive it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from kvboost.arrays import Ints
from kvboost.kernels import Layout
from kvboost.kernels.devices import InputBuffers
from kvboost.kernels.layout import PassShape
from kvboost.step import Rows


class Padding(NamedTuple):
    """The sizes to which a CUDA graph has a batch padded, and its memory for attention scores."""

    shape: PassShape
    logit_rows: int
    score_memory: Tensor | None


@dataclass(frozen=True)
class ForwardBatch:
    """The inputs of one forward pass, with the rows of all its sequences end to end.

    Its tensors are views of the runner's `InputBuffers`. Their addresses therefore stay the same
    from pass to pass, as a CUDA graph needs, and they are valid only until the next batch is
    filled.
    """

    token_ids: Tensor  # [rows]
    positions: Tensor  # [rows]
    logit_indices: Tensor  # [logit rows]: the rows that need logits, ascending
    layout: Layout
    # The host keeps its own copies, because reading a tensor back would wait for the device.
    host_positions: Ints
    host_logit_indices: list[int]

    @classmethod
    def fill(
        cls,
        buffers: InputBuffers,
        batch: Sequence[Rows],
        kv_heads: int,
        padding: Padding | None = None,
    ) -> Self:
        """Write the inputs of `batch` into `buffers`, over those of the previous pass."""
        shape, logit_rows, score_memory = padding or (None, 0, None)
        segments, rows = [each.segment for each in batch], shape.rows if shape else 0
        layout = Layout(segments, kv_heads, buffers.device, buffers, shape, score_memory)
        token_ids = np.concatenate([each.tokens for each in batch])
        positions = np.concatenate([each.positions for each in batch])
        logit_indices = [
            row
            for each, end in zip(batch, layout.row_ends, strict=True)
            if not each.early_exit
            for row in range(end - each.logit_rows, end)
        ]
        return cls(
            buffers.fill("token_ids", _padded(token_ids, rows), np.int64),
            buffers.fill("positions", _padded(positions, rows), np.int64),
            buffers.fill("logit_indices", _padded(logit_indices, logit_rows), np.int64),
            layout,
            positions,
            logit_indices,
        )


def _padded(values: Ints | list[int], size: int) -> ArrayLike:
    return values if len(values) >= size else np.append(values, np.zeros(size - len(values), int))
