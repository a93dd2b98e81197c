"""A second tree of a model's modules that runs on KVBoost's kernels."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import SiLUActivation

from kvboost.kernels import Matrix, Twins, give_up
from kvboost.model.attention import ATTENTION
from kvboost.model.rotary import Rotary


def shadow_of(
    model: Any, kernels: Twins, rotary: Rotary, place: Callable[[Tensor], Tensor], consume: bool
) -> nn.Module:
    """`place` gives a weight the device and dtype that it is multiplied in.

    With `consume` the model is of no further use: each weight is given up once it is packed.
    """
    config = copy.deepcopy(model.config)
    config.output_attentions = config.output_hidden_states = False
    config.return_dict = True
    config._attn_implementation = ATTENTION
    device = place(torch.empty(0)).device
    stock_norm, stock_rotary = type(model.model.norm), model.model.rotary_emb

    def pack(linear: nn.Linear) -> Matrix:
        bias = None if linear.bias is None else linear.bias.detach().to(device)
        matrix = kernels.pack(place(linear.weight.detach()), bias)
        if consume and matrix.weight.data_ptr() != linear.weight.data_ptr():
            give_up(linear.weight)
        return matrix

    head = pack(model.lm_head)

    def stand_in(module: Any) -> Callable[..., Any] | None:
        if isinstance(module, nn.Linear):
            return partial(kernels.linear, matrix=head if module is model.lm_head else pack(module))
        if isinstance(module, nn.Embedding):
            if module.weight is model.lm_head.weight:
                return partial(kernels.embed, matrix=head)
            plain = Twins()
            return partial(plain.embed, matrix=plain.pack(place(module.weight.detach()), None))
        if isinstance(module, stock_norm):
            weight = module.weight.detach().to(device, torch.float32)
            return partial(kernels.rms_norm, weight=weight, epsilon=module.variance_epsilon)
        if isinstance(module, SiLUActivation | nn.SiLU):
            return kernels.silu
        return rotary if module is stock_rotary else None

    def clone(module: nn.Module) -> nn.Module:
        twin = copy.copy(module)
        state = vars(twin)
        state |= {name: value.copy() for name, value in state.items() if isinstance(value, dict)}
        state |= {"training": False} | ({"config": config} if "config" in state else {})
        # Once asked for hidden states, `transformers` leaves hooks that do nothing here.
        for key, hook in module._forward_hooks.items():
            if getattr(hook, "__module__", "").startswith("transformers."):
                del twin._forward_hooks[key]
        state["_modules"] = {name: clone(child) for name, child in state["_modules"].items()}
        if forward := stand_in(module):
            state |= {"forward": forward, "_parameters": {}, "_buffers": {}}
        return twin

    return clone(model)
