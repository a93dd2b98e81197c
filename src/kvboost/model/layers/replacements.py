"""The replacement modules for a patched copy's linear layers, embeddings and experts."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor, nn

from kvboost.arrays import Ints
from kvboost.kernels import Matrix, MatrixGroups, ReferenceKernels
from kvboost.model.layers import llama4
from kvboost.model.layers.experts import (
    ExpertMatrices,
    each_expert,
    follows_interface,
    joined,
    plain_gate,
    projection_names,
    run_experts,
    run_experts_on_device,
)
from kvboost.model.layers.latent import LatentHeads, is_latent_attention
from kvboost.model.layers.lora import apply_adapters
from kvboost.model.layers.norms import kernel_forward
from kvboost.model.layers.patched_copy import ModelPatcher
from kvboost.model.layers.recurrent import recurrent_forward
from kvboost.model.layers.weights import Packer, WeightSource, is_embedding, plain_source, source_of
from kvboost.model.progress import byte_progress

if TYPE_CHECKING:
    from kvboost.kernels.gpu import TritonKernels
    from kvboost.kernels.native import NativeKernels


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
        self._module, self._kernels = patched, packer.kernels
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
        if self._native_call:
            return self._native_call(x, *routing, *kwargs.values())
        count, routing = len(self.projections[0]), (*routing, *kwargs.values())
        if self.routes_on_device:
            return run_experts_on_device(self._module, count, self._project_on_device, x, *routing)
        return run_experts(self._module, count, self._project, x, *routing)

    @cached_property
    def routes_on_device(self) -> bool:
        """Whether the experts run as grouped Triton products, which need them all in one format."""
        kernels = cast("TritonKernels", self._kernels)
        return kernels.is_triton and all(x and all(map(kernels.can_route, x)) for x in self._groups)

    def _project_on_device(self, projection: int, x: Tensor, starts: Tensor) -> Tensor:
        linear = cast("TritonKernels", self._kernels).routed_linear
        return joined(self._module, [linear(x, starts, part) for part in self._groups[projection]])

    def _project(self, projection: int, x: Tensor, counts: Ints) -> Tensor:
        module, experts = self._module, self.projections[projection]
        if parts := self._groups[projection]:
            return joined(module, [self._kernels.grouped_linear(x, counts, part) for part in parts])
        return each_expert(lambda n, rows: joined(module, [f(rows) for f in experts[n]]), x, counts)

    @cached_property
    def _native_call(self) -> Callable[..., Tensor] | None:
        """All experts as one call, if they are the usual gated MLPs on the native kernels."""
        if not self._kernels.is_native or not all(self._groups):
            return None
        from kvboost.kernels.experts import GatedExperts

        try:
            return GatedExperts(
                cast("NativeKernels", self._kernels),
                [groups for parts in self._groups for groups in parts],
                plain_gate(self._module),
            )
        except ValueError:
            return None

    @cached_property
    def _groups(self) -> list[list[MatrixGroups]]:
        """The parts of each projection, or none if an expert takes its inputs in its own order.

        They are gathered at the first call, since the weights are moved after they are packed.
        """
        return [
            [MatrixGroups([x.matrix for x in part]) for part in zip(*experts, strict=True)]
            if all(x.input_order is None for parts in experts for x in parts)
            else []
            for experts in self.projections
        ]


class DenseExperts(Experts):
    """The `forward` of Llama 4's experts, which skips the rows of zeros."""

    def __call__(self, x: Tensor, *_: Tensor, **__: Tensor) -> Tensor:  # [experts * rows, hidden]
        if self.routes_on_device:
            count, is_routed = len(self.projections[0]), x.any(1, keepdim=True)
            own_ids = torch.arange(len(x), device=x.device)[:, None] // (len(x) // count)
            out = super().__call__(x, own_ids.where(is_routed, count), x.new_ones(len(x), 1))
            return out.where(is_routed, 0)
        routed = x.any(1).nonzero()[:, 0]
        expert_ids = routed[:, None] // (len(x) // len(self.projections[0]))
        out = super().__call__(x[routed], expert_ids, x.new_ones(len(routed), 1))
        return torch.zeros_like(x).index_copy_(0, routed, out)


def patched_copy(
    model: Any,
    attention: str,
    packer: Packer,
    rotaries: Mapping[str, Callable[..., Any]],
    on_patched: Callable[[str, nn.Module], None] = lambda name, patched: None,
    unused: Collection[str] = (),
) -> tuple[Any, dict[str, tuple[int, int]]]:
    """Return a patched copy of the model, and the (outputs, inputs) of each linear layer.

    `on_patched` is called with each module of the copy as soon as it is patched. The modules named
    in `unused` are left out of the copy.
    """
    replacer = _Replacer(model, packer, rotaries, uses_pool=attention != "eager")
    sizes = {id(x): x.nbytes for x in model.parameters()}
    description = "Packing weights" if packer.reads_weights else "Probing the model"

    def patch(name: str, module: Any, patched: Any) -> None:
        replacer.patch(name, module, patched)
        own = module.parameters(recurse=follows_interface(module))
        advance(sum(sizes.pop(id(x), 0) for x in own))
        on_patched(name, patched)

    def convert(x: Tensor) -> Tensor:
        return x.to(packer.device, torch.float32 if x.is_floating_point() else x.dtype)

    patcher = ModelPatcher(attention, patch, convert, left_out=(ExpertMatrices,), unused=unused)
    with byte_progress(description, sum(sizes.values())) as advance:
        return patcher.copy_of(model), replacer.shapes


class _Replacer:
    """Installs the replacement modules while the patched copy is made."""

    def __init__(
        self, model: Any, packer: Packer, rotaries: Mapping[str, Any], uses_pool: bool
    ) -> None:
        self._packer, self._rotaries, self._uses_pool = packer, rotaries, uses_pool
        modules = model.named_modules(remove_duplicate=False)
        self._sources = {name: source for name, child in modules if (source := source_of(child))}
        self._remaining_uses = Counter(
            id(x) for _, x in model.named_parameters(remove_duplicate=False)
        )
        self._shared: dict[int, Matrix] = {}  # tied weights, such as the embedding and the head
        self.shapes = {  # of the linear layers
            name: source.shape
            for name, source in self._sources.items()
            if not is_embedding(model.get_submodule(name))
        }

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
            self._empty_weights(patched, "weight", *patched._parameters)
        elif follows_interface(module):
            reads_weights = self._packer.reads_weights
            state["forward"] = (
                Experts(module, patched, self._packer) if reads_weights else _dummy_experts
            )
            self._empty_weights(patched, *projection_names(module))
        elif llama4.is_dense_experts(module):
            interfaces = llama4.as_interface(module), llama4.as_interface(patched)
            reads_weights = self._packer.reads_weights
            state["forward"] = (
                DenseExperts(*interfaces, self._packer) if reads_weights else torch.tanh
            )
            self._empty_weights(patched, *projection_names(interfaces[0]))
        elif self._uses_pool and llama4.counts_positions_from_cache(module):
            state["forward"] = llama4.AttentionAtPositions(patched)
        elif name in self._rotaries:
            state["forward"] = self._rotaries[name]
        elif (forward := kernel_forward(patched, kernels, self._packer.device)) or (
            self._uses_pool and (forward := recurrent_forward(patched))
        ):
            state["forward"] = forward
        elif self._uses_pool and is_latent_attention(module):
            LatentHeads(patched, self._packer).install(patched)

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
