"""The experts of a mixture-of-experts layer, where each expert's matrices are stored apart."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from kvboost.model.layers.weights import QuantizedModule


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


def run_experts(
    module: Any, project: Callable[[int, int, Tensor], Tensor], x: Tensor, *routing: Tensor
) -> Tensor:  # [rows, hidden]
    """Return the weighted sum of each row's experts.

    `project` takes an expert, 0 for its up or 1 for its down projection, and the inputs.
    """
    expert_ids, weights = routing  # [rows, top k]
    gate = module._apply_gate if module.has_gate else module.act_fn
    out = torch.zeros_like(x)
    for expert in expert_ids.unique().tolist():
        rows, rank = torch.where(expert_ids == expert)
        y = project(expert, 1, gate(project(expert, 0, x[rows])))
        out.index_add_(0, rows, (y * weights[rows, rank, None]).to(out.dtype))
    return out


class _SeparateExperts:
    """The `forward` of an experts module with `ExpertMatrices`, for the Hugging Face fallback."""

    def forward(self: Any, x: Tensor, *routing: Tensor, **kwargs: Tensor) -> Tensor:
        return run_experts(self, self._project, x, *routing, *kwargs.values())

    def _project(self: Any, expert: int, projection: int, x: Tensor) -> Tensor:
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
