"""Traces one forward pass through a patched copy, to learn how its layers are connected."""

from collections.abc import Mapping
from typing import Any, Self

from torch import Tensor, nn

from kvboost.model.layers.replacements import Linear


class ModuleTrace:
    """Records the inputs and outputs of every linear layer and every `ModuleList` item."""

    def __init__(self, patched: nn.Module, rows: int) -> None:
        self._model, self._rows = patched, rows
        self._calls: dict[str, list[tuple[Any, Mapping[str, Any], Any]]] = {}
        self._hooks: list[Any] = []

    def __enter__(self) -> Self:
        lists = {n for n, item in self._model.named_modules() if isinstance(item, nn.ModuleList)}
        for name, module in self._model.named_modules():
            if name.rpartition(".")[0] in lists or isinstance(module.forward, Linear):

                def record(_: Any, args: Any, kwargs: Any, out: Any, name: str = name) -> None:
                    self._calls.setdefault(name, []).append((args and args[0], kwargs, out))

                self._hooks.append(module.register_forward_hook(record, with_kwargs=True))
        return self

    def __exit__(self, *_: object) -> None:
        for hook in self._hooks:
            hook.remove()

    def layers(self, count: int) -> list[str]:
        """Return the decoder layers' names: a list of `count` modules that ran once, in order."""
        for name, module in self._model.named_modules():
            if isinstance(module, nn.ModuleList) and len(module) == count:
                names = [f"{name}.{number}" for number in range(len(module))]
                once = [n for n, calls in self._calls.items() if n in names and len(calls) == 1]
                if once == names:
                    return names
        return []

    def chain_starts(self, layers: list[str], head_dim: int) -> list[int | None]:
        """Return the first layer of each layer's chain, as `ModelSpec.chain_starts` defines it."""
        chain_starts: list[int | None] = []
        last_out = last_rotation = None
        for number, name in enumerate(layers):
            ((x, kwargs, out),) = self._calls[name]
            rotation = kwargs.get("position_embeddings")
            shapes = [item.shape for item in rotation] if isinstance(rotation, tuple) else []
            if shapes != [(1, self._rows, head_dim)] * 2 or not isinstance(x, Tensor):
                chain_starts.append(None)
            else:
                chain_starts.append(
                    chain_starts[-1] if x is last_out and rotation is last_rotation else number
                )
            last_out, last_rotation = out, rotation
        return chain_starts

    def all_row_linears(self, layers: list[str]) -> list[str]:
        """Return the traced modules inside `layers` that received every row in every call."""
        inside = tuple(f"{layer}." for layer in layers)
        return [
            name
            for name, calls in self._calls.items()
            if name.startswith(inside)
            and all(isinstance(x, Tensor) and x.shape[:-1] == (1, self._rows) for x, _, _ in calls)
        ]
