"""A second tree of a model's modules, so that the owner's model is never altered."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig


@dataclass
class ModelPatcher:
    attention: str | None  # in place of the model's own implementation
    alter: Callable[[str, Any, Any], None]  # is given a name, the module, and its twin
    place: Callable[[Tensor], Tensor]  # converts the tensors that `alter` leaves
    _configs: dict[int, Any] = field(default_factory=dict)
    _placed: dict[int, Tensor] = field(default_factory=dict)

    def shadow_of(self, module: nn.Module, name: str = "") -> Any:
        """Children are altered before their parents."""
        twin = copy.copy(module)
        state = vars(twin)
        state |= {key: value.copy() for key, value in state.items() if isinstance(value, dict)}
        state["training"] = False
        if isinstance(config := state.get("config"), PreTrainedConfig):
            state["config"] = self._own(config)
        # Once asked for hidden states, `transformers` leaves hooks that do nothing here.
        for key, hook in module._forward_hooks.items():
            if getattr(hook, "__module__", "").startswith("transformers."):
                del twin._forward_hooks[key]
        state["_modules"] = {
            key: child if child is None else self.shadow_of(child, f"{name}.{key}".lstrip("."))
            for key, child in state["_modules"].items()
        }
        self.alter(name, module, twin)
        for tensors in (state["_parameters"], state["_buffers"]):
            for key, x in tensors.items():
                if x is not None and x.numel():
                    if id(x) not in self._placed:
                        self._placed[id(x)] = self.place(x.detach())
                    tensors[key] = self._placed[id(x)]
        return twin

    def _own(self, config: Any) -> Any:
        config = copy.deepcopy(config, self._configs)
        config.output_attentions = config.output_hidden_states = False
        config.return_dict = True
        if hasattr(config, "output_router_logits"):
            config.output_router_logits = False
        if self.attention:
            config._attn_implementation = self.attention
        return config
