"""The parts of a fused decoder layer. `layer.py` runs them on a CPU, `gpu/layer.py` on a GPU."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from kvboost.kernels.layout import Layout
from kvboost.kernels.reference import Activation, AttentionParams, Matrix, ReferenceKernels


@dataclass(frozen=True)
class Norm:
    """An RMS norm."""

    weight: Tensor | None
    epsilon: float


@dataclass(frozen=True)
class AttentionMixer:
    """RoPE attention. Without `k` and `v`, it reads the KV that another layer wrote."""

    q: Matrix
    k: Matrix | None
    v: Matrix | None
    o: Matrix
    kv_heads: int
    head_dim: int
    params: AttentionParams
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    v_norm: Norm | None = None

    @property
    def is_gated(self) -> bool:
        """Whether each query head is followed by a gate for its output, as in Qwen3.5."""
        return self.q.outputs == 2 * self.o.inputs


@dataclass(frozen=True)
class DeltaMixer:
    """Gated DeltaNet: a short convolution, the delta rule, and a norm that `z` gates."""

    qkv: Matrix
    z: Matrix
    beta: Matrix
    alpha: Matrix
    out: Matrix
    taps: Tensor  # [taps, channels]
    decay_rate: Tensor  # [heads]: a row's log decay is `decay_rate * softplus(alpha + decay_bias)`
    decay_bias: Tensor
    norm: Norm
    key_heads: int
    key_dim: int
    is_tiled: bool = False  # `out` takes the first head of each key head, then the second


@dataclass(frozen=True)
class MLP:
    """A gated MLP between two optional norms. Without `up`, it gates the layer's own embedding."""

    gate: Matrix
    up: Matrix | None
    down: Matrix
    activation: Activation
    before: Norm | None = None
    after: Norm | None = None


@dataclass(eq=False)
class FusedLayer(ABC):
    """A token mixer and up to two MLPs, each of which adds its result to the hidden states.

    Kernels do not check sizes, so a layer raises `ValueError` if its parts do not fit each other.
    """

    mixer: AttentionMixer | DeltaMixer
    before: Norm | None
    after: Norm | None = None
    mlp: MLP | None = None
    layer_input_mlp: MLP | None = None  # takes the embedding that Gemma 4 gives each layer
    scale: float = 1.0  # of the layer's output

    def __post_init__(self) -> None:
        mixer, hidden = self.mixer, self.hidden
        norms = [(self.before, hidden), (self.after, hidden)]
        if isinstance(mixer, AttentionMixer):
            heads, kv_width = mixer.o.inputs // mixer.head_dim, mixer.kv_heads * mixer.head_dim
            require(heads % mixer.kv_heads == 0 and (mixer.k is None) == (mixer.v is None))
            width = heads * mixer.head_dim
            shapes = [(mixer.q, hidden, width * (1 + mixer.is_gated)), (mixer.o, width, hidden)]
            others = [(mixer.k, hidden, kv_width), (mixer.v, hidden, kv_width)]
            norms += [(x, mixer.head_dim) for x in (mixer.q_norm, mixer.k_norm, mixer.v_norm)]
        else:
            heads, channels = mixer.beta.outputs, mixer.taps.shape[1]
            values = mixer.out.inputs // heads * heads
            require(channels == 2 * mixer.key_heads * mixer.key_dim + values)
            shapes = [(mixer.qkv, hidden, channels), (mixer.z, hidden, values)]
            others = [(x, hidden, heads) for x in (mixer.beta, mixer.alpha)]
            shapes.append((mixer.out, values, hidden))
            norms.append((mixer.norm, values // heads))
        require(not self.mlp or self.mlp.up)
        for mlp in filter(None, (self.mlp, self.layer_input_mlp)):
            inner = mlp.down.inputs
            others += [
                (mlp.gate, hidden, inner),
                (mlp.up, hidden, inner),
                (mlp.down, inner, hidden),
            ]
            norms += [(mlp.before, hidden), (mlp.after, hidden)]
        require(all((x.inputs, x.outputs) == (n, m) for x, n, m in (*shapes, *others) if x))
        require(all(x.weight.shape == (n,) for x, n in norms if x and x.weight is not None))

    @property
    def hidden(self) -> int:
        return (self.mixer.q if isinstance(self.mixer, AttentionMixer) else self.mixer.z).inputs

    @staticmethod
    @abstractmethod
    def run(
        kernels: ReferenceKernels,
        calls: Sequence["LayerCall"],
        x: Tensor,  # [1, rows, hidden]
        cos: Tensor,  # [1, rows, rotary_dim]
        sin: Tensor,
        layer_input: Tensor | None = None,  # [1, rows, width]
        *,
        only_kv: bool = False,
    ) -> Tensor:
        """Run consecutive layers of this class on the same rows, and return the hidden states.

        With `only_kv` the last layer stops once its KV is written, and its input is returned.
        """


class QueryCorrection(NamedTuple):
    """A low-rank update to the query projection, for some rows."""

    first: Matrix
    second: Matrix
    rows: Tensor  # int64


class LayerCall(NamedTuple):
    layer: FusedLayer
    memory: Sequence[Tensor]  # its KV or its states, in the pool
    layout: Layout
    correction: QueryCorrection | None = None


def require(condition: object) -> None:
    if not condition:
        raise ValueError("the layer's weights, memory and inputs have inconsistent shapes")
