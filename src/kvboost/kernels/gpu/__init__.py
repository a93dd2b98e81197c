"""The GPU kernels: Triton, and cuBLAS for plain matrix products."""

from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from kvboost.kernels.formats import QuantFormat
from kvboost.kernels.gpu import attention, recurrent, rowwise
from kvboost.kernels.gpu.linear import GroupTable, grouped_product, product
from kvboost.kernels.layer_parts import Norm
from kvboost.kernels.layout import Layout
from kvboost.kernels.recurrent import RecurrenceParams
from kvboost.kernels.reference import AttentionParams, Matrix, MatrixGroups, ReferenceKernels


class TritonKernels(ReferenceKernels):
    """The kernels of a layer that runs through its modules. `layer.py` has the fused one.

    None of them makes the host wait, and all accept the padded rows of a CUDA graph.
    """

    name, is_triton = "triton", True

    def __init__(self) -> None:
        self._tables: WeakKeyDictionary[MatrixGroups, GroupTable | None] = WeakKeyDictionary()

    def keeps_packed(self, quant_format: QuantFormat, device: torch.device) -> bool:
        return True

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        out = product(x.reshape(-1, matrix.inputs), matrix).float()
        return out.view(*x.shape[:-1], matrix.outputs)

    def batched_linear(self, x: Tensor, groups: MatrixGroups) -> Tensor:
        if not self.can_route(groups):
            return super().batched_linear(x, groups)
        count, rows, _ = x.shape
        starts = torch.arange(0, (count + 1) * rows, rows, dtype=torch.int32, device=x.device)
        return self.routed_linear(x.flatten(0, 1), starts, groups).view(count, rows, -1)

    def routed_linear(self, x: Tensor, starts: Tensor, groups: MatrixGroups) -> Tensor:
        """Run `grouped_linear`, given on the device the row at which each matrix starts."""
        table = self._tables[groups]
        assert table
        return grouped_product(x, starts, table)

    def can_route(self, groups: MatrixGroups) -> bool:
        """Prepare matrices for `routed_linear`, and return whether they can share one product."""
        if groups not in self._tables:
            self._tables[groups] = GroupTable.of(groups)
        return self._tables[groups] is not None

    def rms_norm(self, x: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
        if not x.numel():
            return x
        rows, norm = x.contiguous().view(-1, x.shape[-1]), Norm(weight, epsilon)
        return rowwise.add_and_norm(rows, None, None, 1.0, norm, torch.float32)[1].view(x.shape)

    def convolve(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        has_silu: bool,
        states: Tensor,
        layout: Layout,
    ) -> Tensor:
        return recurrent.convolve(x, weight, bias, has_silu, states, layout)

    def recur(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        log_decay: Tensor,
        beta: Tensor,
        params: RecurrenceParams,
        states: Tensor,
        layout: Layout,
    ) -> Tensor:
        return recurrent.recur(q, k, v, log_decay, beta, params, states, layout)

    def attend(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        layer: Tensor,
        layout: Layout,
        params: AttentionParams,
    ) -> Tensor:
        k, v = (x if x is None else _by_row(x) for x in (k, v))
        queries = rowwise.rotate_and_write(_by_row(q), k, v, layer, layout)
        return attention.attend(queries, layer, layout, params).float()[None]


def _by_row(heads: Tensor) -> Tensor:  # [1, heads, rows, head_dim] to [rows, heads, head_dim]
    return heads[0].transpose(0, 1).contiguous()
