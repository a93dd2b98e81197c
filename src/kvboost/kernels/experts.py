"""A mixture's experts as one native call. Its reference is `model.layers.experts.run_experts`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kvboost.kernels import _native
from kvboost.kernels.native import NativeKernels, dense_rows, matrix_table
from kvboost.kernels.reference import Activation, MatrixGroups

MOST_CHOICES = 1024  # as in csrc/experts.h


class GatedExperts:
    """Experts that each compute `down(activation(gate(x)) * up(x))`.

    `projections` are the gate, up and down projections. The first two may come as one, with the
    gate's outputs first. `ValueError` is raised if they cannot run as grouped products.
    """

    def __init__(
        self, native: NativeKernels, projections: Sequence[MatrixGroups], activation: Activation
    ) -> None:
        self._native, self._projections, self._activation = native, projections, activation
        *ups, down = (groups.matrices[0] for groups in projections)
        tables = [table for x in projections if (table := matrix_table(x)) is not None]
        shapes = {(x.inputs, x.outputs * len(ups)) for x in ups}
        if len(tables) < len(projections) or shapes != {(down.outputs, 2 * down.inputs)}:
            raise ValueError("the experts differ in their format, or are not gated")
        self._table = torch.stack(tables)  # [projections, experts, fields]
        self._hidden, self._scratch = down.outputs, sum(x.columns for x in (*ups, down))

    def __call__(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:  # [rows, hidden]
        """Return each row's weighted sum of experts. The other arguments are [rows, top k]."""
        native, (rows, top_k) = self._native, weights.shape
        projections, experts, _ = self._table.shape
        x, weights = dense_rows(x, self._hidden), dense_rows(weights.float(), top_k)
        expert_ids = expert_ids.long().contiguous()
        if x.shape[:-1] != (rows,) or expert_ids.shape != weights.shape:
            raise ValueError(f"{x.shape} cannot be routed by {expert_ids.shape}")
        if not all(0 <= number < experts for number in set(expert_ids.view(-1).tolist())):
            raise ValueError(f"a row is routed to none of the {experts} experts")
        out = torch.empty_like(x)
        _native.mix_experts(
            *(native.variant, native.threads, x.data_ptr(), out.data_ptr()),
            *(expert_ids.data_ptr(), weights.data_ptr()),
            *(native.scratch(min(rows * top_k, MOST_CHOICES) * self._scratch), rows, top_k),
            *(self._activation, self._table.data_ptr(), experts, projections * experts),
        )
        return out
