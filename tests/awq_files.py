"""Writes a model as an AWQ checkpoint in the GEMM layout, by rounding to the nearest code."""

import copy

import torch
from safetensors.torch import save_file

ORDER = 0, 2, 4, 6, 1, 3, 5, 7


def words(codes):  # [rows, columns]
    parts = (codes[:, column::8].long() << 4 * place for place, column in enumerate(ORDER))
    return sum(parts).to(torch.int32).contiguous()


def write_awq(model, tokenizer, path, group=32, **settings):
    """Gives the stock model with the weights that the checkpoint stands for."""
    rounded, tensors = copy.deepcopy(model).float().requires_grad_(False), {}
    for name, x in rounded.named_parameters():
        if not name.endswith("_proj.weight"):
            tensors[name] = x.copy_(x.half()).half()
            continue
        groups, layer = x.T.unflatten(0, (-1, group)), name.removesuffix(".weight")
        least, most = groups.aminmax(dim=1, keepdim=True)
        scales = ((most - least).clamp(min=1e-5) / 15).half().float()
        zeros = (-least / scales).round().clamp(0, 15)
        codes = ((groups / scales).round() + zeros).clamp(0, 15)
        tensors[f"{layer}.qweight"] = words(codes.flatten(0, 1))
        tensors[f"{layer}.qzeros"] = words(zeros[:, 0])
        tensors[f"{layer}.scales"] = scales[:, 0].half().contiguous()
        x.copy_(((codes - zeros) * scales).flatten(0, 1).T)
    write_config(model.config, tokenizer, path, group, **settings)
    save_file(tensors, path / "model.safetensors")
    return rounded


def write_config(config, tokenizer, path, group, **settings):
    config = copy.deepcopy(config)
    own = {"quant_method": "awq", "bits": 4, "group_size": group, "zero_point": True}
    config.quantization_config = own | {"version": "gemm"} | settings
    config.save_pretrained(path)
    tokenizer.save_pretrained(path)
