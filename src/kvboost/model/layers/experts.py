"""The experts of a mixture-of-experts layer, where each expert's matrices are stored apart."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from kvboost.arrays import Ints
from kvboost.kernels import Activation
from kvboost.kernels.devices import indices
from kvboost.model.layers.weights import QuantizedModule

MAX_EXPERT_ROWS = 1024  # in one product, which bounds the memory of its inputs and outputs
MAX_DEVICE_EXPERT_ROWS = 16_384  # the same on a GPU, where each product reads all the experts

# Takes 0 for the up or 1 for the down projection, inputs that are sorted by expert, and how many of
# them each expert has.
Projection = Callable[[int, Tensor, Ints], Tensor]


class ExpertMatrices(nn.ModuleList):
    """One projection of all experts, in place of the stacked parameter of `transformers`.

    Each part has one [outputs, inputs] matrix for each expert, in any format. `gate_up_proj` may
    come as one part, with its rows in the order of `transformers`, or as the gate and then the up
    projection.
    """

    def __init__(self, *parts: Sequence[QuantizedModule | Tensor]) -> None:
        experts = list(zip(*parts, strict=True))
        shapes = {tuple(x.shape) for part in parts for x in part}
        if len(shapes) != 1:
            raise ValueError(f"the experts' matrices differ in shape: {sorted(shapes)}")
        super().__init__(nn.ModuleList(map(_as_module, expert)) for expert in experts)
        outputs, inputs = shapes.pop()
        self.shape = len(experts), len(parts) * outputs, inputs

    def install(self, module: Any, name: str) -> None:
        """Replace the parameter `name` of a module that follows the experts interface."""
        delattr(module, name)
        module.add_module(name, self)
        if not isinstance(module, _SeparateExperts):
            module.__class__ = _with_separate_experts(module.__class__)


def follows_interface(module: Any) -> bool:
    """Return whether a module holds experts as the experts interface of `transformers` has them."""
    has_norm = getattr(module, "has_post_expert_norm", False)  # older versions have no such norm
    return hasattr(module, "is_transposed") and not has_norm


def projection_names(module: Any) -> tuple[str, str]:
    """Return the parameter names of the up and down projections."""
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def joined(module: Any, parts: Sequence[Tensor]) -> Tensor:  # each [rows, outputs]
    """Join the outputs of a projection's parts, in the order that the module's gate expects."""
    if len(parts) == 1:
        return parts[0]
    return (
        torch.cat([*parts], -1) if module.is_concatenated else torch.stack([*parts], -1).flatten(1)
    )


def plain_gate(module: Any) -> Activation:
    """Return the experts' activation, or raise `ValueError` unless it simply gates `up`."""
    activation: Any = getattr(getattr(module, "act_fn", None), "forward", None)
    if module.has_gate and module.is_concatenated and hasattr(activation, "kind"):
        values = [[-1e4, -30, -1, 0.3, 2, 30, 1e4]]  # past any clamp
        gate = torch.tensor(values, dtype=torch.float32, device="cpu")
        up = gate.roll(1)
        if torch.equal(module._apply_gate(torch.cat([gate, up], 1)), activation(gate) * up):
            return Activation(activation.kind)
    raise ValueError("the experts have a gate of their own")


def run_experts(
    module: Any, count: int, project: Projection, x: Tensor, *routing: Tensor
) -> Tensor:
    """Return the weighted sum of each row's experts, of which there are `count`: [rows, hidden]."""
    expert_ids, weights = routing  # [rows, top k]
    gate = module._apply_gate if module.has_gate else module.act_fn
    ids = expert_ids.flatten().cpu().numpy()
    order, out = ids.argsort(kind="stable"), torch.zeros_like(x)
    for start in range(0, len(order), MAX_EXPERT_ROWS):
        part = order[start : start + MAX_EXPERT_ROWS]
        counts = np.bincount(ids[part], minlength=count)
        rows, at = indices(part // expert_ids.shape[1], x.device), indices(part, x.device)
        y = project(1, gate(project(0, x.index_select(0, rows), counts)), counts)
        out.index_add_(0, rows, (y * weights.take(at)[:, None]).to(out.dtype))
    return out


def run_experts_on_device(
    module: Any,
    count: int,
    project: Callable[[int, Tensor, Tensor], Tensor],
    x: Tensor,
    *routing: Tensor,
) -> Tensor:
    """Do what `run_experts` does, without reading the routing back to the host.

    `project` gets the row at which each expert starts, and the end of the last one. A choice of the
    expert `count` is skipped, and leaves its row undefined.
    """
    gate, top_k = module._apply_gate if module.has_gate else module.act_fn, routing[0].shape[1]
    experts, outputs = torch.arange(count + 1, device=x.device), []
    parts = (each.split(MAX_DEVICE_EXPERT_ROWS // top_k) for each in (x, *routing))
    for rows, expert_ids, weights in zip(*parts, strict=True):
        sorted_ids, order = expert_ids.flatten().long().sort(stable=True)
        starts = torch.searchsorted(sorted_ids, experts, out_int32=True)
        y = project(1, gate(project(0, rows[order // top_k], starts)), starts)
        y = torch.empty_like(y).index_copy_(0, order, y).view(len(rows), top_k, -1)
        outputs.append((y * weights[..., None]).sum(1))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def each_expert(project: Callable[[int, Tensor], Tensor], x: Tensor, counts: Ints) -> Tensor:
    """Call `project` with each expert that has rows in `x`, and with those rows."""
    parts = enumerate(x.split(counts.tolist()))
    return torch.cat([project(expert, rows) for expert, rows in parts if len(rows)])


class _SeparateExperts:
    """The `forward` of an experts module with `ExpertMatrices`, for the Hugging Face fallback."""

    def forward(self: Any, x: Tensor, *routing: Tensor, **kwargs: Tensor) -> Tensor:
        def project(projection: int, rows: Tensor, counts: Ints) -> Tensor:
            return each_expert(partial(self._project, projection), rows, counts)

        return run_experts(self, len(self.down_proj), project, x, *routing, *kwargs.values())

    def _project(self: Any, projection: int, expert: int, x: Tensor) -> Tensor:
        name = projection_names(self)[projection]
        if isinstance(weight := getattr(self, name)[expert], Tensor):
            y = functional.linear(x, weight.T if self.is_transposed else weight)
        else:
            y = joined(self, [part(x) for part in weight])
        return y + getattr(self, f"{name}_bias")[expert] if self.has_bias else y


@cache
def _with_separate_experts(module_type: type) -> type:
    return type(module_type.__name__, (_SeparateExperts, module_type), {})


def _as_module(matrix: QuantizedModule | Tensor) -> nn.Module:
    if isinstance(matrix, QuantizedModule):
        return matrix
    linear = nn.Linear(matrix.shape[1], len(matrix), bias=False, device="meta")
    linear.weight = nn.Parameter(matrix, False)
    return linear
