"""Traces one forward pass through a patched copy, to learn how its layers are connected."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

from torch import Tensor, nn
from transformers import PreTrainedModel

from kvboost.model.layers.replacements import Linear
from kvboost.model.probe.attention_trace import AttentionTrace
from kvboost.model.spec import DecoderLayerSpec


class _Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    out: Any
    attention_end: int  # how many attention calls had been made when it returned
    states_end: int


class ModuleTrace:
    """Records the inputs and outputs of every linear layer and every `ModuleList` item."""

    def __init__(self, patched: nn.Module, rows: int) -> None:
        self.attention = AttentionTrace()  # for the pass to fill
        self._model, self._rows = patched, rows
        self._calls: dict[str, list[_Call]] = {}
        self._hooks: list[Any] = []

    def __enter__(self) -> Self:
        lists = {n for n, item in self._model.named_modules() if isinstance(item, nn.ModuleList)}
        for name, module in self._model.named_modules():
            if name.rpartition(".")[0] in lists or isinstance(module.forward, Linear):

                def record(_: Any, args: Any, kwargs: Any, out: Any, name: str = name) -> None:
                    ends = len(self.attention.calls), len(self.attention.states)
                    self._calls.setdefault(name, []).append(_Call(args, kwargs, out, *ends))

                self._hooks.append(module.register_forward_hook(record, with_kwargs=True))
        return self

    def __exit__(self, *_: object) -> None:
        for hook in self._hooks:
            hook.remove()

    def layers(self) -> list[DecoderLayerSpec]:
        """Return the decoder layers: a list of modules that ran once each, and made every call."""
        totals = len(self.attention.calls), len(self.attention.states)
        for name, module in self._model.named_modules():
            if isinstance(module, nn.ModuleList) and (len(module) == totals[0] or totals[1]):
                names = [f"{name}.{number}" for number in range(len(module))]
                once = [n for n, calls in self._calls.items() if n in names and len(calls) == 1]
                if names and once == names and self._calls[names[-1]][0][3:] == totals:
                    return list(self._specs_of(names))
        return []

    def _specs_of(self, names: list[str]) -> Iterator[DecoderLayerSpec]:
        last, chain_start = _Call((), {}, None, 0, 0), None
        for number, name in enumerate(names):
            (call,) = self._calls[name]
            x, *others = call.args or [None]
            rotation = call.kwargs.get("position_embeddings")
            if not (rotary_dim := self._rotary_dim(rotation)) or not isinstance(x, Tensor):
                chain_start = None
            elif (
                x is not last.out
                or rotation is not last.kwargs.get("position_embeddings")
                or any(isinstance(x, Tensor) for x in [*others, call.kwargs.get("per_layer_input")])
            ):
                chain_start = number
            attention = range(last.attention_end, call.attention_end)
            states = range(last.states_end, call.states_end)
            yield DecoderLayerSpec(name, attention, states, chain_start, rotary_dim)
            last = call

    def _rotary_dim(self, rotation: Any) -> int:
        """Return the width of a plain cos and sin, whose two halves are equal, or else 0."""
        if not isinstance(rotation, tuple) or len(rotation) != 2:
            return 0
        width = int(rotation[0].shape[-1])
        is_plain = (
            x.shape == (1, self._rows, width) and x.equal(x.roll(width // 2, -1)) for x in rotation
        )
        return width * all(is_plain)

    def towers(self) -> list[str]:
        """Return the submodels in which no traced module ran."""
        modules = self._model.named_modules()
        submodels = [
            name for name, module in modules if name and isinstance(module, PreTrainedModel)
        ]
        return [x for x in submodels if not any(name.startswith(f"{x}.") for name in self._calls)]

    def all_row_linears(self, layers: list[DecoderLayerSpec]) -> list[str]:
        """Return the traced modules inside `layers` that received every row in every call."""
        inside = tuple(f"{layer.name}." for layer in layers)
        return [
            name
            for name, calls in self._calls.items()
            if name.startswith(inside)
            and all(
                isinstance(x := call.args and call.args[0], Tensor)
                and x.shape[:-1] == (1, self._rows)
                for call in calls
            )
        ]
