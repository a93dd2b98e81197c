"""Copies a model's module tree for patching, so that the caller's model is never changed."""

import copy
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig


@dataclass
class ModelPatcher:
    """Makes a patched copy of a model, which shares every tensor that it does not convert."""

    attention: str | None  # the attention implementation to use; None keeps the model's own
    patch: Callable[[str, Any, Any], None]  # called with a name, the module, and its copy
    convert: Callable[[Tensor], Tensor]  # applied to the tensors that `patch` leaves
    left_out: tuple[type, ...] = ()  # types of modules that `patch` replaces with their parent
    unused: Collection[str] = ()  # the names of modules that become None
    _configs: dict[int, Any] = field(default_factory=dict)
    _converted: dict[int, Tensor] = field(default_factory=dict)

    def copy_of(self, module: nn.Module, name: str = "") -> Any:
        """Return the patched copy of `module`. Children are patched before their parents."""
        patched = copy.copy(module)
        state = vars(patched)
        state |= {key: value.copy() for key, value in state.items() if isinstance(value, dict)}
        state["training"] = False
        if isinstance(config := state.get("config"), PreTrainedConfig):
            state["config"] = self._patched_config(config)
        # After a call that outputs hidden states, `transformers` leaves hooks that do nothing here.
        for key, hook in module._forward_hooks.items():
            if getattr(hook, "__module__", "").startswith("transformers."):
                del patched._forward_hooks[key]
        paths = {key: f"{name}.{key}".lstrip(".") for key in state["_modules"]}
        state["_modules"] = {
            key: None
            if child is None or paths[key] in self.unused
            else self.copy_of(child, paths[key])
            for key, child in state["_modules"].items()
            if not isinstance(child, self.left_out)
        }
        self.patch(name, module, patched)
        for tensors in (state["_parameters"], state["_buffers"]):
            for key, x in tensors.items():
                if x is not None and x.numel():
                    if id(x) not in self._converted:
                        self._converted[id(x)] = self.convert(x.detach())
                    tensors[key] = self._converted[id(x)]
        return patched

    def _patched_config(self, config: Any) -> Any:
        config = copy.deepcopy(config, self._configs)
        config.output_attentions = config.output_hidden_states = False
        config.return_dict = True
        if hasattr(config, "output_router_logits"):
            config.output_router_logits = False
        if self.attention:
            config._attn_implementation = self.attention
        return config
