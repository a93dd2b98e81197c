"""Replaces decoder layers with fused ones, where a check shows that they give the same results."""

import copy
import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from kvboost.cache.pool import KVPool
from kvboost.cache.spec import KVCacheSpec
from kvboost.kernels import Activation, Layout, ReferenceKernels, Segment
from kvboost.kernels.devices import indices
from kvboost.kernels.layer_parts import (
    AttentionMixer,
    DeltaMixer,
    FusedLayer,
    LayerCall,
    QueryCorrection,
)
from kvboost.model.layers import fusable
from kvboost.model.layers.attention import EarlyExit, ForwardContext, current_forward, set_context
from kvboost.model.layers.lora import AdapterRows, current_adapters
from kvboost.model.spec import DecoderLayerSpec, ModelSpec
from kvboost.step import StateRows

PROBE_ROWS = 3
GPU_TOLERANCE = 0.01  # of a row's norm. cuBLAS may sum a joined product in another order


@dataclass(frozen=True)
class _Fused:
    layer: FusedLayer
    rest: fusable.Rest | None
    spec: DecoderLayerSpec
    kv_layer: int | None  # the layer of the pool that it attends to, unless it is recurrent
    writes_kv: bool
    # No later layer writes to the pool, so only the rows that need logits have to finish this one.
    may_skip_rows: bool
    query_name: str = ""  # of its query projection

    def on(self, context: ForwardContext, layout: Layout) -> LayerCall:
        if self.kv_layer is None:
            states = context.states[self.spec.states.start : self.spec.states.stop]
            return LayerCall(self.layer, states, layout)
        kv = context.kv[self.kv_layer]
        call = LayerCall(self.layer, (kv,), context.physical(layout, self.kv_layer))
        for calibration, rows in current_adapters.get():  # any other adapter runs unfused
            if rows is not None and (delta := calibration.deltas.get(self.query_name)):
                return call._replace(correction=QueryCorrection(*delta, rows))
        return call


@torch.inference_mode()
def fuse_layers(
    patched: Any,
    spec: ModelSpec,
    kernels: ReferenceKernels,
    device: torch.device,
    cache_spec: KVCacheSpec,
    load_layer: Callable[[int], None],
) -> int:
    """Fuse every layer that gives the same output when fused, and return their number.

    `load_layer` makes a layer's weights readable, in case they are streamed.
    """
    modules, layer_type = [patched.get_submodule(x.name) for x in spec.layers], _layer_type(kernels)
    check, fused = _Check(spec, cache_spec, kernels, device), {}
    for number, module in enumerate(modules):
        hooked = any(x._forward_hooks or x._forward_pre_hooks for x in module.modules())
        if hooked or spec.layers[number].chain_start is None:
            continue
        load_layer(number)
        try:
            if check.passes(module, candidate := _candidate(module, number, spec, layer_type)):
                fused[number] = candidate
        except (AttributeError, KeyError, RuntimeError, TypeError, ValueError):
            pass  # the layer is built in another way
    # An unfused layer that shares KV takes it from the modules of its owner, which must then run.
    unfused = (x for number, x in enumerate(spec.layers) if number not in fused)
    needed = {spec.attention_layers[call].kv_layer for x in unfused for call in x.attention}
    fused = {n: x for n, x in fused.items() if not (x.writes_kv and x.kv_layer in needed)}

    # In a chain of fused layers, the first runs them all and the rest do nothing.
    for key, numbers in groupby(
        range(len(modules)),
        lambda n: n in fused and (spec.layers[n].chain_start, fused[n].rest),
    ):
        chain = list(numbers)
        for number in chain if key else ():
            layers = [fused[n] for n in chain] if number == chain[0] else []
            modules[number].forward = _FusedForward(modules[number], kernels, layers)
    return len(fused)


def _layer_type(kernels: ReferenceKernels) -> type[FusedLayer]:
    """Import late, since either the C extension or Triton may be missing."""
    if kernels.is_triton:
        from kvboost.kernels.gpu.layer import TritonLayer

        return TritonLayer
    from kvboost.kernels.layer import NativeLayer

    return NativeLayer


def _candidate(module: Any, number: int, spec: ModelSpec, layer_type: type[FusedLayer]) -> _Fused:
    layer_spec = spec.layers[number]
    if layer_spec.states:
        mixer: AttentionMixer | DeltaMixer = fusable.delta_mixer(module)
        return _Fused(
            *fusable.fused_layer(module, mixer, layer_type), layer_spec, None, False, False
        )
    (call,) = layer_spec.attention
    attention = spec.attention_layers[call]
    mixer = fusable.attention_mixer(module, attention, spec.cache.layers[attention.kv_layer])
    later_writes = any(x.owns_kv for x in spec.attention_layers[call + 1 :])
    may_skip_rows = not later_writes and layer_spec.states.stop == len(spec.cache.states)
    layer, rest = fusable.fused_layer(module, mixer, layer_type)
    query_name, owns_kv = module.self_attn.q_proj.forward.name, attention.owns_kv
    return _Fused(layer, rest, layer_spec, attention.kv_layer, owns_kv, may_skip_rows, query_name)


class _Check:
    """Compares a fused layer with the layer's own modules, on a few random rows.

    On a CPU the bits must be equal. On a GPU, what the layer adds to its input and the KV that it
    writes must each agree to rounding.
    """

    def __init__(
        self,
        spec: ModelSpec,
        cache_spec: KVCacheSpec,
        kernels: ReferenceKernels,
        device: torch.device,
    ) -> None:
        self._spec, self._kernels, self._device = spec, kernels, device
        self._generator = torch.Generator().manual_seed(0)
        num_states, rows = int(bool(cache_spec.states)), np.arange(PROBE_ROWS)
        budget = PROBE_ROWS * cache_spec.bytes_per_token + cache_spec.bytes_per_state
        self._pool = KVPool(cache_spec, budget, device, num_states=num_states)
        for kv in self._pool.groups:
            kv.copy_(self._random(*kv.shape))
        segment = Segment(rows, rows, state=StateRows(-1, np.full(PROBE_ROWS, -1)))
        self._layout = Layout([segment], cache_spec.kv_heads, device)
        self._positions = indices(rows + spec.context_length - PROBE_ROWS, device)[None]

    def passes(self, module: Any, fused: _Fused) -> bool:
        x = self._random(1, PROBE_ROWS, fused.layer.hidden)
        angles = 3 * self._random(1, PROBE_ROWS, fused.spec.rotary_dim // 2).repeat(1, 1, 2)
        rotation, mlp = (angles.cos(), angles.sin()), fused.layer.layer_input_mlp
        layer_input = self._random(1, PROBE_ROWS, mlp.down.inputs) if mlp else None
        inputs: dict[str, Any] = {"position_embeddings": rotation, "position_ids": self._positions}
        if "shared_kv_states" in inspect.signature(module.forward).parameters:
            inputs["per_layer_input"] = layer_input
            inputs["shared_kv_states"] = defaultdict(lambda: (None, None))
        pool, kernels, layers = self._pool, self._kernels, self._spec.attention_layers
        context = ForwardContext(kernels, pool.layers, pool.states, self._layout, layers)
        context.layer, context.state = fused.spec.attention.start, fused.spec.states.start
        kv = pool.layers[fused.kv_layer or 0]
        with set_context(current_forward, context), _KernelGates(kernels):
            expected, expected_kv = module(x.clone(), **inputs), kv.clone()
            actual = _run(kernels, [fused], context, x, *rotation, self._layout, layer_input)
        if kernels.is_native:
            return torch.equal(actual, expected)
        kept = fused.layer.scale * x
        return _agree(actual - kept, expected - kept) and all(map(_agree, kv, expected_kv))

    def _random(self, *shape: int) -> Tensor:
        values = torch.randn(shape, generator=self._generator, dtype=torch.float32)
        return values.to(self._device)


def _agree(actual: Tensor, expected: Tensor) -> bool:  # [..., rows, channels]
    """Compare the median row, since rounding may route one row to another expert."""
    error, size = (x.float().square().sum((0, 2)) for x in (actual - expected, expected))
    return bool((error <= GPU_TOLERANCE**2 * size).sum() > PROBE_ROWS // 2)


class _KernelGates(TorchFunctionMode):
    """Gives the kernels' rounding to the functions that modules call directly, during the check."""

    def __init__(self, kernels: ReferenceKernels) -> None:
        super().__init__()
        self._kernels = kernels
        self._kinds = dict.fromkeys([torch.sigmoid, Tensor.sigmoid], Activation.SIGMOID)
        self._kinds[functional.softplus] = Activation.SOFTPLUS

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self._kinds and len(args) == 1 and not kwargs:
            return self._kernels.activate(args[0], self._kinds[func])
        return func(*args, **kwargs or {})


class _FusedForward:
    """The `forward` of a fused layer.

    A pass with offloaded KV or with a LoRA adapter runs the unfused modules, on the same weights.
    """

    def __init__(self, module: Any, kernels: ReferenceKernels, chain: list[_Fused]) -> None:
        self._unfused, self._kernels, self._chain = copy.copy(module).forward, kernels, chain
        self._num_whole = sum(not fused.may_skip_rows for fused in chain)

    def __call__(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        context, chain = current_forward.get(), self._chain
        adapters = current_adapters.get()
        if context.paging or not all(adapter.is_calibration for adapter, _ in adapters):
            return self._unfused(x, *args, **kwargs)
        if not chain:
            return x
        context.layer, context.state = chain[-1].spec.attention.stop, chain[-1].spec.states.stop
        layer_input = args[0] if args else kwargs.get("per_layer_input")
        cos, sin = kwargs["position_embeddings"]

        def run_all_rows(layers: list[_Fused], only_kv: bool) -> Tensor:
            return _run(
                self._kernels, layers, context, x, cos, sin, context.layout, layer_input, only_kv
            )

        if context.exit_layer is not None and context.exit_layer < context.layer:
            run_all_rows([f for f in chain if f.spec.attention.start <= context.exit_layer], True)
            raise EarlyExit
        whole, last = chain[: self._num_whole], chain[self._num_whole :]
        if not last or not (logit_rows := context.logit_rows):
            return run_all_rows(chain, False)
        if writers := whole + last[: last[0].writes_kv]:
            x = run_all_rows(writers, last[0].writes_kv)
        if layout := logit_rows.layout:
            rows = logit_rows.rows
            inputs = x[:, rows], cos[:, rows], sin[:, rows]
            layer_input = None if layer_input is None else layer_input[:, rows]
            with set_context(current_adapters, _within(adapters, rows)):
                x[:, rows] = _run(self._kernels, last, context, *inputs, layout, layer_input)
        return x


def _within(adapters: Sequence[AdapterRows], rows: list[int]) -> list[AdapterRows]:
    """Return each adapter's rows as indices into `rows`."""
    return [
        (adapter, own if own is None else torch.isin(torch.tensor(rows), own).nonzero()[:, 0])
        for adapter, own in adapters
    ]


def _run(
    kernels: ReferenceKernels,
    chain: list[_Fused],
    context: ForwardContext,
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    layout: Layout,
    layer_input: Tensor | None,
    only_kv: bool = False,
) -> Tensor:
    layers, rest = [fused.on(context, layout) for fused in chain], chain[-1].rest
    x = chain[0].layer.run(kernels, layers, x, cos, sin, layer_input, only_kv=only_kv)
    return rest(x) if rest and not only_kv else x
