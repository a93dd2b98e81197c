"""What runs in place of a shadow's linear layers, embeddings, experts and norms."""

import copy
import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import SiLUActivation

from kvboost.kernels import Matrix, ReferenceKernels
from kvboost.model.layers.lora import adapted
from kvboost.model.layers.patched_copy import ModelPatcher
from kvboost.model.layers.weights import Packer, Source, is_embedding, plain_source, source_of


@dataclass(eq=False)
class Linear:
    name: str
    kernels: ReferenceKernels
    matrix: Matrix

    def __call__(self, x: Tensor) -> Tensor:
        return adapted(self.name, x, self.kernels.linear(x, self.matrix))


class Lookup(nn.Embedding):
    """Goes in under a subclass, whose own `forward` may scale the result or shift the ids."""

    look_up: Any

    def forward(self, input: Tensor) -> Tensor:
        return self.look_up(input)  # type: ignore[no-any-return]


class Experts:
    """For a module that follows the experts interface of `transformers`."""

    def __init__(self, module: Any, twin: Any, packer: Packer) -> None:
        self._gate = twin._apply_gate if module.has_gate else twin.act_fn
        self.pairs = [
            [Linear("", packer.kernels, packer.pack(source)) for source in pair]
            for pair in self.sources(module)
        ]
        for name, linear in zip(self.names(module), self.pairs[0], strict=True):
            packer.done_with([getattr(module, name)], linear.matrix)

    @classmethod
    def sources(cls, module: Any) -> list[list[Source]]:
        """Of each expert, up and down."""

        def source(name: str, number: int) -> Source:
            bias = getattr(module, f"{name}_bias")[number] if module.has_bias else None
            return plain_source(getattr(module, name)[number], bias, module.is_transposed)

        count = len(module.down_proj)
        return [[source(name, number) for name in cls.names(module)] for number in range(count)]

    @staticmethod
    def fits(module: Any) -> bool:
        return hasattr(module, "is_transposed") and not getattr(
            module, "has_post_expert_norm", True
        )

    @staticmethod
    def names(module: Any) -> tuple[str, str]:
        return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"

    def __call__(self, x: Tensor, *routing: Tensor, **named: Tensor) -> Tensor:  # [rows, hidden]
        chosen, weights = *routing, *named.values()  # [rows, experts of a row]
        out = torch.zeros_like(x)
        for number in chosen.unique().tolist():
            (up, down), (rows, rank) = self.pairs[number], torch.where(chosen == number)
            out.index_add_(0, rows, down(self._gate(up(x[rows]))) * weights[rows, rank, None])
        return out


def patched_copy(
    model: Any,
    attention: str,
    packer: Packer,
    rotaries: Mapping[str, Callable[..., Any]],
    made: Callable[[str, nn.Module], None] = lambda name, twin: None,
) -> tuple[Any, dict[str, tuple[int, int]]]:
    """The shadow, and the shapes of its linear layers. `made` hears of each module in turn."""
    stand_ins = _StandIns(model, packer, rotaries)

    def alter(name: str, module: Any, twin: Any) -> None:
        stand_ins.alter(name, module, twin)
        made(name, twin)

    def place(x: Tensor) -> Tensor:
        return x.to(packer.device, torch.float32 if x.is_floating_point() else x.dtype)

    return ModelPatcher(attention, alter, place).shadow_of(model), stand_ins.shapes


class _StandIns:
    """Alters a shadow's modules as it is made."""

    def __init__(self, model: Any, packer: Packer, rotaries: Mapping[str, Any]) -> None:
        self._packer, self._rotaries = packer, rotaries
        modules = model.named_modules(remove_duplicate=False)
        self._sources = {name: source for name, each in modules if (source := source_of(each))}
        self._users = Counter(id(x) for _, x in model.named_parameters(remove_duplicate=False))
        self._shared: dict[int, Matrix] = {}  # such as an embedding that is also the head
        self.shapes: dict[str, tuple[int, int]] = {}  # of the linear layers

    def alter(self, name: str, module: Any, twin: Any) -> None:
        kernels, state = self._packer.kernels, vars(twin)
        kind: Any = type(module)
        if name in self._sources:
            matrix = self._matrix(self._sources.pop(name))
            if isinstance(module, nn.Embedding):
                twin.__class__ = _over_lookup(kind)
                state["look_up"] = partial(kernels.embed, matrix=matrix)
            elif is_embedding(module):
                state["forward"] = partial(_embed, kernels, matrix, module.factor)
            else:
                state["forward"] = Linear(name, kernels, matrix)
                self.shapes[name] = matrix.outputs, matrix.inputs
            self._empty(twin, "weight", *twin._parameters)
        elif Experts.fits(module):
            reads = self._packer.reads_weights
            state["forward"] = Experts(module, twin, self._packer) if reads else _any_expert
            self._empty(twin, *Experts.names(module))
        elif name in self._rotaries:
            state["forward"] = self._rotaries[name]
        elif norm := _as_rms_norm(twin, self._packer.device):
            state["forward"] = partial(kernels.rms_norm, weight=norm[0], epsilon=norm[1])
        elif isinstance(module, SiLUActivation | nn.SiLU):
            state["forward"] = kernels.silu

    def _matrix(self, source: Source) -> Matrix:
        key = id(source.stored[0])
        self._users[key] -= 1
        shared = self._shared.pop(key, None)
        if shared and shared.bias is None and source.bias is None:
            matrix = shared
        else:
            matrix = self._packer.pack(source, last_use=not self._users[key])
        if self._users[key]:
            self._shared[key] = matrix
        else:
            self._packer.done_with(source.stored, matrix)
        return matrix

    def _empty(self, twin: Any, *names: str) -> None:
        """Models ask a weight for its dtype and device. Any other use fails, in the probe."""
        empty = torch.empty(0, dtype=torch.float32, device=self._packer.device)
        twin._parameters |= {n: empty for n in names if twin._parameters.get(n, 0) is not None}


def linears_of(module: nn.Module) -> Iterator[Linear]:
    for each in module.modules():
        if isinstance(forward := vars(each).get("forward"), Linear):
            yield forward
        elif isinstance(forward, Experts):
            yield from (linear for pair in forward.pairs for linear in pair)


def _embed(kernels: ReferenceKernels, matrix: Matrix, factor: float, tokens: Tensor) -> Tensor:
    return kernels.embed(tokens, matrix) * factor


def _any_expert(x: Tensor, *routing: Tensor, **named: Tensor) -> Tensor:
    """For the probe, in which rounding must not pick another expert."""
    _, weights = *routing, *named.values()
    return x.roll(1, -1).tanh() * weights.sum(-1, keepdim=True)


@cache
def _over_lookup(kind: type[nn.Embedding]) -> Any:
    return Lookup if kind is nn.Embedding else type(kind.__name__, (kind, Lookup), {})


def _as_rms_norm(twin: Any, device: torch.device) -> tuple[Tensor, float] | None:
    """The weight and epsilon with which the kernel gives what the module does, if there are any."""
    kind, epsilon = type(twin), getattr(twin, "variance_epsilon", getattr(twin, "eps", None))
    if not kind.__name__.endswith("RMSNorm") or kind is nn.RMSNorm or not epsilon:
        return None
    weight = twin._parameters.get("weight")
    if (
        len(twin._parameters) > 1
        or weight is None
        or weight.ndim != 1
        or _arguments(kind.forward) > 2
    ):
        return None
    twin, weight = copy.copy(twin), weight.detach().to(device, torch.float32)
    twin._parameters = {"weight": weight}
    x = torch.linspace(-1, 3, len(weight), device=device) * weight.new_tensor(
        [[[1], [epsilon**0.5]]]
    )
    expected = twin.forward(x)
    for candidate in (weight, 1 + weight):
        if torch.allclose(ReferenceKernels().rms_norm(x, candidate, epsilon), expected, 1e-5, 1e-6):
            return candidate, epsilon
    return None


@cache
def _arguments(function: Any) -> int:
    return len(inspect.signature(function).parameters)
