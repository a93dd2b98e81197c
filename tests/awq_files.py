"""Writes a model as an AWQ checkpoint in the GEMM layout, by rounding to the nearest level."""

import copy

import torch
from safetensors.torch import save_file

ORDER = 0, 2, 4, 6, 1, 3, 5, 7


def words(quants):  # [rows, columns]
    parts = (quants[:, column::8].long() << 4 * nibble for nibble, column in enumerate(ORDER))
    return sum(parts).to(torch.int32).contiguous()


def awq_tensors(x, group):  # [outputs, inputs]
    """Round a matrix in place, and return the tensors that encode it."""
    groups = x.T.unflatten(0, (-1, group))
    low, high = groups.aminmax(dim=1, keepdim=True)
    scales = ((high - low).clamp(min=1e-5) / 15).half().float()
    zeros = (-low / scales).round().clamp(0, 15)
    quants = ((groups / scales).round() + zeros).clamp(0, 15)
    x.copy_(((quants - zeros) * scales).flatten(0, 1).T)
    return {
        "qweight": words(quants.flatten(0, 1)),
        "qzeros": words(zeros[:, 0]),
        "scales": scales[:, 0].half().contiguous(),
    }


def write_awq(model, tokenizer, path, group=32, **settings):
    """Write the checkpoint, and return the model with the dequantized weights that it encodes."""
    rounded, tensors = copy.deepcopy(model).float().requires_grad_(False), {}
    for name, x in rounded.named_parameters():
        if not name.endswith("_proj.weight"):
            tensors[name] = x.copy_(x.half()).half()
            continue
        layer = name.removesuffix(".weight")
        tensors |= {f"{layer}.{key}": part for key, part in awq_tensors(x, group).items()}
    write_config(model.config, tokenizer, path, group, **settings)
    save_file(tensors, path / "model.safetensors")
    return rounded


def write_config(config, tokenizer, path, group, **settings):
    config = copy.deepcopy(config)
    defaults = {"quant_method": "awq", "bits": 4, "group_size": group, "zero_point": True}
    config.quantization_config = defaults | {"version": "gemm"} | settings
    config.save_pretrained(path)
    tokenizer.save_pretrained(path)
