"""The inputs of one forward pass, as views of buffers that outlive it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from torch import Tensor

from kvboost.arrays import Ints
from kvboost.kernels import Layout
from kvboost.kernels.devices import InputBuffers
from kvboost.step import Rows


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
    def fill(cls, buffers: InputBuffers, batch: Sequence[Rows], kv_heads: int) -> Self:
        """Write the inputs of `batch` into `buffers`, over those of the previous pass."""
        layout = Layout([rows.segment for rows in batch], kv_heads, buffers.device, buffers)
        token_ids = np.concatenate([rows.tokens for rows in batch])
        positions = np.concatenate([rows.positions for rows in batch])
        logit_indices = [
            row
            for rows, end in zip(batch, layout.row_ends, strict=True)
            if not rows.early_exit
            for row in range(end - rows.logit_rows, end)
        ]
        return cls(
            buffers.fill("token_ids", token_ids, np.int64),
            buffers.fill("positions", positions, np.int64),
            buffers.fill("logit_indices", logit_indices, np.int64),
            layout,
            positions,
            logit_indices,
        )
