"""The GGUF weights that llama.cpp's converter reshapes, reorders, splits or merges."""

import re

import torch
from torch import Tensor

from kvboost.model.loaders.assemble import Weight
from kvboost.model.loaders.gguf_header import GgufTensor
from kvboost.model.loaders.gguf_weights import GgufWeights, block_of, floats_of, matrix_of


class Qwen35Weights(GgufWeights):
    """Value heads are stored tiled: the first of each key head, then the second of each."""

    # Newer files keep two projections in one tensor: its name, and whether this one comes first.
    MERGED = {  # noqa: RUF012
        "in_proj_qkv": ("attn_qkv_gate", True),
        "in_proj_z": ("attn_qkv_gate", False),
        "in_proj_b": ("ssm_beta_alpha", True),
        "in_proj_a": ("ssm_beta_alpha", False),
    }

    def read(self, name: str) -> Weight | None:
        module, found, rest = name.partition(".linear_attn.")
        if not found:  # the other norms' weights are stored with 1 added
            weight = super().read(name)
            return weight - 1 if isinstance(weight, Tensor) and "norm" in name else weight
        part, config = rest.removesuffix(".weight"), self.config
        is_one_per_head = part in ("in_proj_a", "in_proj_b", "A_log", "dt_bias")
        width = 1 if is_one_per_head else config.linear_value_head_dim
        values = torch.arange(config.linear_num_value_heads * width)
        tiled = values.view(config.linear_num_key_heads, -1, width).transpose(0, 1).flatten()
        keys = 2 * config.linear_num_key_heads * config.linear_key_head_dim
        keys *= part in ("in_proj_qkv", "conv1d")
        rows = torch.cat([torch.arange(keys), keys + tiled.argsort()])
        tensor = self.take(f"{module}.linear_attn.dt_proj.bias" if part == "dt_bias" else name)
        if not (tensor := tensor or self._merged(name, part, len(rows))):
            return None
        is_tiled = not tiled.equal(values)
        match part:
            case "norm":
                return floats_of(tensor)
            case "A_log":
                return (-floats_of(tensor)[rows]).log()
            case "dt_bias":
                return floats_of(tensor)[rows]
            case "conv1d":
                return floats_of(tensor)[rows, None]
            case "out_proj":
                return matrix_of(tensor, input_order=tiled if is_tiled else None)
        return matrix_of(tensor, rows if is_tiled else None)

    def _merged(self, name: str, part: str, count: int) -> GgufTensor | None:
        stored, is_first = self.MERGED.get(part, ("", False))
        if not (tensor := self.take_stored(f"{block_of(name)}.{stored}.weight")):
            return None
        return tensor.rows(slice(count) if is_first else slice(-count, None))


class Lfm2Weights(GgufWeights):
    def read(self, name: str) -> Weight | None:
        if name.endswith("conv.conv.weight"):
            return floats_of(tensor)[:, None] if (tensor := self.take(name)) else None
        return super().read(name)


class Gemma4Weights(GgufWeights):
    VECTORS = {  # noqa: RUF012
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
        "layer_scalar": "layer_output_scale.weight",
    }

    def read(self, name: str) -> Weight | None:
        if stored := self.VECTORS.get(name.split(".", 3)[-1]):
            if tensor := self.take_stored(f"{block_of(name)}.{stored}"):
                return floats_of(tensor)
            return torch.ones(1) if name.endswith("layer_scalar") else None
        return super().read(name)

    def is_unused(self, name: str) -> bool:
        """Return True also for the keys and values of a layer that shares another's."""
        config, found = self.config, re.match(r"blk\.(\d+)\.attn_(k|v|k_norm)\.", name)
        first_shared = config.num_hidden_layers - config.num_kv_shared_layers
        return bool(found and int(found[1]) >= first_shared) or super().is_unused(name)


class DeepseekWeights(GgufWeights):
    def read(self, name: str) -> Weight | None:
        if name.endswith("e_score_correction_bias"):
            tensor = self.take_stored(f"{block_of(name)}.exp_probs_b.bias")
            return floats_of(tensor) if tensor else torch.zeros(self.config.n_routed_experts)
        if name.endswith("kv_b_proj.weight"):
            keys, values = (self.take_stored(f"{block_of(name)}.attn_{x}_b.weight") for x in "kv")
            if keys and values:  # [heads, rank, key_dim] and [heads, value_dim, rank]
                return torch.cat([floats_of(keys).mT, floats_of(values)], 1).flatten(0, 1)
        return super().read(name)


WEIGHT_READERS: dict[str, type[GgufWeights]] = {
    "qwen35": Qwen35Weights,
    "qwen35moe": Qwen35Weights,
    "lfm2": Lfm2Weights,
    "gemma4": Gemma4Weights,
    "deepseek2": DeepseekWeights,
}
