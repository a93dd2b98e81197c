"""Follows one pass through a shadow, to learn how its layers are joined."""

from collections.abc import Mapping
from typing import Any, Self

from torch import Tensor, nn

from kvboost.model.layers.replacements import Linear


class Trace:
    """What went into and came out of each item of a list of modules, and each linear layer."""

    def __init__(self, shadow: nn.Module, rows: int) -> None:
        self._model, self._rows = shadow, rows
        self._calls: dict[str, list[tuple[Any, Mapping[str, Any], Any]]] = {}
        self._hooks: list[Any] = []

    def __enter__(self) -> Self:
        lists = {n for n, each in self._model.named_modules() if isinstance(each, nn.ModuleList)}
        for name, module in self._model.named_modules():
            if name.rpartition(".")[0] in lists or isinstance(module.forward, Linear):

                def note(_: Any, args: Any, named: Any, out: Any, name: str = name) -> None:
                    self._calls.setdefault(name, []).append((args and args[0], named, out))

                self._hooks.append(module.register_forward_hook(note, with_kwargs=True))
        return self

    def __exit__(self, *_: object) -> None:
        for hook in self._hooks:
            hook.remove()

    def layers(self, count: int) -> list[str]:
        for name, module in self._model.named_modules():
            if isinstance(module, nn.ModuleList) and len(module) == count:
                names = [f"{name}.{number}" for number in range(len(module))]
                once = [n for n, calls in self._calls.items() if n in names and len(calls) == 1]
                if once == names:
                    return names
        return []

    def chains(self, layers: list[str], width: int) -> list[int | None]:
        chains: list[int | None] = []
        last_out = last_turn = None
        for number, name in enumerate(layers):
            ((x, named, out),) = self._calls[name]
            turn = named.get("position_embeddings")
            shapes = [each.shape for each in turn] if isinstance(turn, tuple) else []
            if shapes != [(1, self._rows, width)] * 2 or not isinstance(x, Tensor):
                chains.append(None)
            else:
                chains.append(chains[-1] if x is last_out and turn is last_turn else number)
            last_out, last_turn = out, turn
        return chains

    def whole(self, layers: list[str]) -> list[str]:
        inside = tuple(f"{layer}." for layer in layers)
        return [
            name
            for name, calls in self._calls.items()
            if name.startswith(inside)
            and all(isinstance(x, Tensor) and x.shape[:-1] == (1, self._rows) for x, _, _ in calls)
        ]
