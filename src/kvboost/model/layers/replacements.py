"""The replacement modules for a patched copy's linear layers, embeddings, experts and norms."""

import copy
import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import SiLUActivation

from kvboost.kernels import Matrix, ReferenceKernels
from kvboost.model.layers.experts import (
    ExpertMatrices,
    follows_interface,
    joined,
    projection_names,
    run_experts,
)
from kvboost.model.layers.lora import apply_adapters
from kvboost.model.layers.patched_copy import ModelPatcher
from kvboost.model.layers.weights import Packer, WeightSource, is_embedding, plain_source, source_of
from kvboost.model.progress import byte_progress


@dataclass(eq=False)
class Linear:
    """The `forward` of a linear layer: a packed matrix on KVBoost's kernels, plus any adapters."""

    name: str
    kernels: ReferenceKernels
    matrix: Matrix
    input_order: Tensor | None = None  # the input that each column of the matrix multiplies

    def __call__(self, x: Tensor) -> Tensor:
        ordered = x if self.input_order is None else x.index_select(-1, self.input_order)
        return apply_adapters(self.name, x, self.kernels.linear(ordered, self.matrix))


class KernelEmbedding(nn.Embedding):
    """An embedding that reads a packed matrix.

    It is inserted as a base of the model's own subclass, whose `forward` may scale the result or
    shift the ids.
    """

    look_up: Any

    def forward(self, input: Tensor) -> Tensor:
        return self.look_up(input)  # type: ignore[no-any-return]


class Experts:
    """The `forward` of an MoE module that follows the experts interface of `transformers`."""

    def __init__(self, module: Any, patched: Any, packer: Packer) -> None:
        self._module = patched
        self.projections = [self._packed(module, name, packer) for name in projection_names(module)]

    @classmethod
    def sources(cls, module: Any, name: str) -> list[list[WeightSource]]:
        """Return the weights of one projection: for each expert, those of its parts."""
        weights = getattr(module, name)
        biases = getattr(module, f"{name}_bias") if module.has_bias else [None] * len(weights)

        def parts(weight: Any, bias: Tensor | None) -> list[WeightSource]:
            if isinstance(weight, Tensor):
                return [plain_source(weight, bias, module.is_transposed)]
            sources = [source for part in weight if (source := source_of(part))]
            if bias is None:
                return sources
            count = len(sources)
            shares = bias.view(count, -1) if module.is_concatenated else bias.view(-1, count).T
            return [replace(x, bias=y.contiguous()) for x, y in zip(sources, shares, strict=True)]

        return [parts(*expert) for expert in zip(weights, biases, strict=True)]

    @classmethod
    def _packed(cls, module: Any, name: str, packer: Packer) -> list[list[Linear]]:
        weights = getattr(module, name)

        def pack(source: WeightSource) -> Linear:
            order, matrix = _input_order(source, packer), packer.pack(source)
            if isinstance(weights, ExpertMatrices):
                packer.release(source.stored, matrix)
            return Linear("", packer.kernels, matrix, order)

        experts = [[pack(source) for source in parts] for parts in cls.sources(module, name)]
        if isinstance(weights, Tensor):
            packer.release([weights], experts[0][0].matrix)
        return experts

    def __call__(self, x: Tensor, *routing: Tensor, **kwargs: Tensor) -> Tensor:  # [rows, hidden]
        return run_experts(self._module, self._project, x, *routing, *kwargs.values())

    def _project(self, expert: int, projection: int, x: Tensor) -> Tensor:
        return joined(self._module, [part(x) for part in self.projections[projection][expert]])


def patched_copy(
    model: Any,
    attention: str,
    packer: Packer,
    rotaries: Mapping[str, Callable[..., Any]],
    on_patched: Callable[[str, nn.Module], None] = lambda name, patched: None,
) -> tuple[Any, dict[str, tuple[int, int]]]:
    """Return a patched copy of the model, and the (outputs, inputs) of each linear layer.

    `on_patched` is called with each module of the copy as soon as it is patched.
    """
    replacer = _Replacer(model, packer, rotaries)
    sizes = {id(x): x.nbytes for x in model.parameters()}
    description = "Packing weights" if packer.reads_weights else "Probing the model"

    def patch(name: str, module: Any, patched: Any) -> None:
        replacer.patch(name, module, patched)
        own = module.parameters(recurse=follows_interface(module))
        advance(sum(sizes.pop(id(x), 0) for x in own))
        on_patched(name, patched)

    def convert(x: Tensor) -> Tensor:
        return x.to(packer.device, torch.float32 if x.is_floating_point() else x.dtype)

    patcher = ModelPatcher(attention, patch, convert, left_out=(ExpertMatrices,))
    with byte_progress(description, sum(sizes.values())) as advance:
        return patcher.copy_of(model), replacer.shapes


class _Replacer:
    """Installs the replacement modules while the patched copy is made."""

    def __init__(self, model: Any, packer: Packer, rotaries: Mapping[str, Any]) -> None:
        self._packer, self._rotaries = packer, rotaries
        modules = model.named_modules(remove_duplicate=False)
        self._sources = {name: source for name, child in modules if (source := source_of(child))}
        self._remaining_uses = Counter(
            id(x) for _, x in model.named_parameters(remove_duplicate=False)
        )
        self._shared: dict[int, Matrix] = {}  # tied weights, such as the embedding and the head
        self.shapes: dict[str, tuple[int, int]] = {}  # of the linear layers

    def patch(self, name: str, module: Any, patched: Any) -> None:
        kernels, state = self._packer.kernels, vars(patched)
        module_type: Any = type(module)
        if name in self._sources:
            order = _input_order(source := self._sources.pop(name), self._packer)
            matrix = self._matrix(source)
            if isinstance(module, nn.Embedding):
                patched.__class__ = _with_kernel_embedding(module_type)
                state["look_up"] = partial(kernels.embed, matrix=matrix)
            elif is_embedding(module):
                state["forward"] = partial(_embed, kernels, matrix, module.factor)
            else:
                state["forward"] = Linear(name, kernels, matrix, order)
                self.shapes[name] = matrix.outputs, matrix.inputs
            self._empty_weights(patched, "weight", *patched._parameters)
        elif follows_interface(module):
            reads_weights = self._packer.reads_weights
            state["forward"] = (
                Experts(module, patched, self._packer) if reads_weights else _dummy_experts
            )
            self._empty_weights(patched, *projection_names(module))
        elif name in self._rotaries:
            state["forward"] = self._rotaries[name]
        elif norm := _as_rms_norm(patched, self._packer.device):
            state["forward"] = partial(kernels.rms_norm, weight=norm[0], epsilon=norm[1])
        elif isinstance(module, SiLUActivation | nn.SiLU):
            state["forward"] = kernels.silu

    def _matrix(self, source: WeightSource) -> Matrix:
        """Pack a weight, once if it is tied, and release the original after its last use."""
        key = id(source.stored[0])
        self._remaining_uses[key] -= 1
        shared = self._shared.pop(key, None)
        if shared and shared.bias is None and source.bias is None:
            matrix = shared
        else:
            matrix = self._packer.pack(source, last_use=not self._remaining_uses[key])
        if self._remaining_uses[key]:
            self._shared[key] = matrix
        else:
            self._packer.release(source.stored, matrix)
        return matrix

    def _empty_weights(self, patched: Any, *names: str) -> None:
        """Replace parameters with an empty tensor.

        Models ask a weight for its dtype and device, which still works. Any other use fails in the
        probe.
        """
        empty = torch.empty(0, dtype=torch.float32, device=self._packer.device)
        patched._parameters |= {
            n: empty for n in names if patched._parameters.get(n, 0) is not None
        }


def linears_of(module: nn.Module) -> Iterator[Linear]:
    """Yield every `Linear` in a patched module, including those of its experts."""
    for child in module.modules():
        if isinstance(forward := vars(child).get("forward"), Linear):
            yield forward
        elif isinstance(forward, Experts):
            yield from (x for experts in forward.projections for parts in experts for x in parts)


def _input_order(source: WeightSource, packer: Packer) -> Tensor | None:
    """Return a copy of a matrix's input order, since the original is freed with its weights."""
    order = source.input_order
    return None if order is None else order.detach().to(packer.device, copy=True)


def _embed(kernels: ReferenceKernels, matrix: Matrix, factor: float, tokens: Tensor) -> Tensor:
    return kernels.embed(tokens, matrix) * factor


def _dummy_experts(x: Tensor, *routing: Tensor, **kwargs: Tensor) -> Tensor:
    """Replace the experts in the probe, where rounding must not select a different expert."""
    _, weights = *routing, *kwargs.values()
    return x.roll(1, -1).tanh() * weights.sum(-1, keepdim=True)


@cache
def _with_kernel_embedding(module_type: type[nn.Embedding]) -> Any:
    return (
        KernelEmbedding
        if module_type is nn.Embedding
        else type(module_type.__name__, (module_type, KernelEmbedding), {})
    )


def _as_rms_norm(patched: Any, device: torch.device) -> tuple[Tensor, float] | None:
    """Return the weight and epsilon with which the RMS norm kernel matches the module, if any."""
    module_type = type(patched)
    epsilon = getattr(patched, "variance_epsilon", getattr(patched, "eps", None))
    if not module_type.__name__.endswith("RMSNorm") or module_type is nn.RMSNorm or not epsilon:
        return None
    weight = patched._parameters.get("weight")
    if (
        len(patched._parameters) > 1
        or weight is None
        or weight.ndim != 1
        or _parameter_count(module_type.forward) > 2
    ):
        return None
    patched, weight = copy.copy(patched), weight.detach().to(device, torch.float32)
    patched._parameters = {"weight": weight}
    x = torch.linspace(-1, 3, len(weight), device=device) * weight.new_tensor(
        [[[1], [epsilon**0.5]]]
    )
    expected = patched.forward(x)
    for candidate in (weight, 1 + weight):
        if torch.allclose(ReferenceKernels().rms_norm(x, candidate, epsilon), expected, 1e-5, 1e-6):
            return candidate, epsilon
    return None


@cache
def _parameter_count(function: Any) -> int:
    return len(inspect.signature(function).parameters)
