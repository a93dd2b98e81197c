"""Recognizes the norms and activations that the kernels compute, by running the model's own."""

import copy
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from kvboost.kernels import Activation, ReferenceKernels

ACTIVATIONS = {
    "SiLU": Activation.SILU,
    "SiLUActivation": Activation.SILU,
    "GELUTanh": Activation.GELU_TANH,
}


@dataclass(frozen=True)
class RMSNorm:
    """The `forward` of an RMS norm. With a `gate`, the result is multiplied by its SiLU."""

    kernels: ReferenceKernels
    weight: Tensor | None
    epsilon: float

    def __call__(self, x: Tensor, gate: Tensor | None = None) -> Tensor:
        normed = self.kernels.rms_norm(x, self.weight, self.epsilon)
        return normed if gate is None else normed * self.kernels.activate(gate, Activation.SILU)


@dataclass(frozen=True)
class Activate:
    """The `forward` of an activation."""

    kernels: ReferenceKernels
    kind: Activation

    def __call__(self, x: Tensor) -> Tensor:
        return self.kernels.activate(x, self.kind)


def kernel_forward(
    patched: Any, kernels: ReferenceKernels, device: torch.device
) -> Callable[..., Tensor] | None:
    """Return the `forward` of a norm or an activation on the kernels, or else None."""
    module_type = type(patched)
    is_built_in = module_type.__module__.startswith(("torch.", "transformers."))
    if isinstance(patched, nn.SiLU) or (is_built_in and module_type.__name__ in ACTIVATIONS):
        return Activate(kernels, ACTIVATIONS.get(module_type.__name__, Activation.SILU))
    epsilon = getattr(patched, "variance_epsilon", getattr(patched, "eps", None))
    is_gated = module_type.__name__.endswith("RMSNormGated")
    is_norm = is_gated or module_type.__name__.endswith("RMSNorm")
    if not is_norm or module_type is nn.RMSNorm or not epsilon:
        return None
    if len(patched._parameters) > 1 or _parameter_count(module_type.forward) != 2 + is_gated:
        return None
    patched, weight = copy.copy(patched), patched._parameters.get("weight")
    candidates: list[Tensor | None]
    if weight is not None and weight.ndim == 1:
        weight = weight.detach().to(device, torch.float32)
        patched._parameters = {"weight": weight}
        candidates, width = [weight, 1 + weight], len(weight)
    elif getattr(patched, "with_scale", True) is False:
        candidates, width = [None], 8
    else:
        return None
    x = torch.linspace(-1, 3, width, dtype=torch.float32, device=device)
    x = x * x.new_tensor([[[1], [epsilon**0.5]]])
    inputs = (x, 3 * x.flip(-1) - 1) if is_gated else (x,)
    expected = patched.forward(*inputs)
    for candidate in candidates:
        if torch.allclose(
            RMSNorm(ReferenceKernels(), candidate, epsilon)(*inputs), expected, 1e-5, 1e-6
        ):
            return RMSNorm(kernels, candidate, epsilon)
    return None


@cache
def _parameter_count(function: Any) -> int:
    return len(inspect.signature(function).parameters)
