"""Multi-head latent attention (MLA) straight from the cached latents.

The model would expand every latent to a key and a value for each head. Here that projection is
absorbed: its key half is applied to the queries, and its value half to the attention's output. All
heads then attend to one row for each token, which is the key's RoPE part and then the latent.
"""

from typing import Any

import torch
from torch import Tensor

from kvboost.kernels import MatrixGroups, ReferenceKernels
from kvboost.model.layers.lora import apply_adapters, current_adapters
from kvboost.model.layers.weights import Packer, plain_source


def is_latent_attention(module: Any) -> bool:
    return hasattr(type(module), "expand_kv") and hasattr(module, "kv_b_proj")


class LatentHeads:
    """The absorbed projections of one attention module, as a matrix for each head."""

    def __init__(self, patched: Any, packer: Packer) -> None:
        projection = patched.kv_b_proj.forward
        self._name, self._rank = projection.name, projection.matrix.inputs
        self._dims = patched.qk_nope_head_dim, patched.v_head_dim
        self._kernels = packer.kernels if packer.reads_weights else ReferenceKernels()
        stored = projection.matrix.weight.dtype
        dtype = packer.dtype or (stored if stored.is_floating_point else torch.float16)

        def pack(heads: Tensor) -> MatrixGroups:
            weights = [x.to(dtype).contiguous() for x in heads]
            if not packer.reads_weights:
                return MatrixGroups([self._kernels.pack(x, None) for x in weights])
            return MatrixGroups([packer.pack(plain_source(x, None, False)) for x in weights])

        dense = projection(torch.eye(self._rank, dtype=torch.float32, device=packer.device)[None])
        self._to_latent, self._to_value = map(pack, self._by_head(dense))

    def install(self, patched: Any) -> None:
        """Have the module pass its latents to the attention function, which then calls this."""
        patched.kv_b_proj.forward = None  # frees the packed matrix
        vars(patched).update(expand_kv=_join, latent_heads=self)

    def absorb(self, query: Tensor) -> Tensor:  # [1, heads, rows, head_dim]
        """Return the queries for the cached rows."""
        plain, rotary = query[0].tensor_split([self._dims[0]], -1)
        return torch.cat([rotary, self._project(plain, self._to_latent, 0)], -1)[None]

    def expand(self, out: Tensor) -> Tensor:  # [1, rows, heads, width of a cached row]
        """Return each head's values, from its weighted sum of the cached rows."""
        latents = out[0, ..., -self._rank :].transpose(0, 1)
        return self._project(latents, self._to_value, 1).transpose(0, 1)[None]

    def _project(
        self, x: Tensor, matrices: MatrixGroups, half: int
    ) -> Tensor:  # [heads, rows, ...]
        out = self._kernels.batched_linear(x, matrices)
        # An adapter of this projection never shares a pass, so it applies to every row.
        if any(self._name in adapter.deltas for adapter, _ in current_adapters.get()):
            identity = torch.eye(self._rank, dtype=x.dtype, device=x.device)[None]
            delta = apply_adapters(self._name, identity, x.new_zeros(()))
            out = out + x @ self._by_head(delta)[half].mT
        return out

    def _by_head(self, dense: Tensor) -> tuple[Tensor, Tensor]:  # [1, rank, all outputs]
        """Return each head's two matrices, as [heads, outputs, inputs]."""
        keys, values = dense.view(self._rank, -1, sum(self._dims)).split(self._dims, -1)
        return keys.transpose(0, 1), values.permute(1, 2, 0)


def _join(latent: Tensor, rotary: Tensor) -> tuple[Tensor, Tensor]:  # each [1, 1, rows, ...]
    """Replace `expand_kv`. The keys become the rows to cache, and the values the latents."""
    return torch.cat([rotary, latent], -1), latent
