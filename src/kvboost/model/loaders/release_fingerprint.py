"""The fingerprint that KVBoost 0.1.0 gave a quantized checkpoint, under which it stored KV.

That release hashed the weights in the form in which it held them, and it expanded most quantized
types to 16 bits. This file reads a checkpoint as that release did. It does not use the loaders,
because they change and its results must not.
"""

import copy
import json
import logging
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.initialization import no_init_weights
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from kvboost.kernels import discard
from kvboost.model.loaders.fingerprint import LazyTensor, buffers_of, hash_model
from kvboost.model.loaders.gguf_header import GgufTensor, read_header

NOT_SERVED = b""  # in place of the fingerprint of a checkpoint that the release refused or misread
GGUF_FAMILIES = "llama", "qwen2", "qwen3", "gemma2", "gemma3", "phi3"  # it read these itself
GGUF_MIXTURES = {"qwen2moe": "qwen2_moe", "qwen3moe": "qwen3_moe"}  # and these all as float16
GGUF_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
GGUF_KEPT = {"Q8_0": 34, "Q4_0": 18}  # the types that it did not expand, and the bytes of a block
AWQ_PARTS = "qweight", "qzeros", "scales"
STRIP = 1 << 21  # the number of weights that are expanded at a time

Shape = tuple[int, ...]
# Takes a parameter's name and shape, and returns the tensors that stood for it, by their last name.
Reader = Callable[[str, Shape], dict[str, LazyTensor]]

log = logging.getLogger("kvboost")


def release_fingerprint(path: Path, config: Any, dtype: torch.dtype | None) -> bytes | None:
    """Return the fingerprint of a GGUF file or a folder, or None if it cannot be computed now.

    `dtype` is the one to which `transformers` was asked to convert a folder's weights, if any.
    """
    config = copy.deepcopy(config)
    vars(config).pop("quantization_config", None)
    try:
        if path.is_dir():
            return _of_folder(path, config, dtype or config.dtype or torch.bfloat16)
        return _of_gguf(path, config)
    except FileNotFoundError:
        return NOT_SERVED
    except (MemoryError, OSError, RuntimeError) as error:  # the last is torch's for no memory
        log.warning("any KV that KVBoost 0.1.0 stored for this model is not used: %a", str(error))
        return None
    except Exception:  # a tensor is missing, or `transformers` refuses the config
        return NOT_SERVED


def _of_folder(folder: Path, config: Any, dtype: torch.dtype) -> bytes:
    settings = json.loads((folder / "config.json").read_bytes()).get("quantization_config") or {}
    if (method := settings.get("quant_method")) not in ("awq", "mxfp4"):
        return NOT_SERVED
    files = {"model.safetensors"}
    if (index := folder / "model.safetensors.index.json").exists():
        files = set(json.loads(index.read_bytes())["weight_map"].values())
    unread = {name: x for file in files for name, x in load_file(folder / file).items()}

    def read_awq(name: str, shape: Shape) -> dict[str, LazyTensor]:
        module, _, key = name.rpartition(".")
        keys = AWQ_PARTS if key == "weight" and f"{module}.qweight" in unread else [key]
        return {x: LazyTensor.of(unread.pop(f"{module}.{x}"), page_out=True) for x in keys}

    def read_mxfp4(name: str, shape: Shape) -> dict[str, LazyTensor]:
        key = name.rpartition(".")[2]
        if f"{name}_blocks" not in unread:
            x = unread.pop(name)
            return {key: LazyTensor(dtype, shape, lambda: [x.to(dtype)])}
        blocks, scales = (unread.pop(f"{name}_{part}").split(1) for part in ("blocks", "scales"))
        expand = partial(convert_moe_packed_tensors, dtype=dtype)
        return {key: LazyTensor(dtype, shape, partial(map, expand, blocks, scales))}

    tensors = _tensors(_empty_model(config), read_awq if method == "awq" else read_mxfp4)
    # The release dropped any other tensor, such as an activation's scales, so its KV was wrong.
    if any(not name.endswith(("lm_head.weight", "inv_freq")) for name in unread):
        return NOT_SERVED
    return hash_model(config, tensors)


def _of_gguf(path: Path, config: Any) -> bytes:
    import gguf

    header = read_header(path)
    family, stored = header.metadata["general.architecture"], header.tensors
    is_mixture = family in GGUF_MIXTURES
    is_scaled = any(key.startswith(f"{family}.rope.scaling.f") for key in header.metadata)
    if is_mixture and not is_scaled:
        config = AutoConfig.from_pretrained(path.parent, gguf_file=path.name)
    elif family not in GGUF_FAMILIES:
        return NOT_SERVED
    kinds = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(kinds[family], config.num_hidden_layers)

    def find(name: str) -> GgufTensor:
        return stored[names.get_name(name, (".weight", ".bias"))]

    def read(name: str, shape: Shape) -> dict[str, LazyTensor]:
        tensor, key = find(name), name.rpartition(".")[2]
        if len(shape) == 1:  # Gemma's norm weights are stored with 1 added
            return {key: LazyTensor.of(_floats(tensor) - int(family.startswith("gemma")))}
        rows = torch.arange(shape[0])
        if family == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
            rows = rows.view(-1, config.head_dim // 2, 2).transpose(1, 2).flatten()
        parts = partial(_strips, tensor, rows)
        if tensor.kind in GGUF_KEPT:
            blocks = shape[0], shape[1] // 32, GGUF_KEPT[tensor.kind]
            return {"blocks": LazyTensor(torch.uint8, blocks, parts)}
        return {key: LazyTensor(GGUF_FLOATS.get(tensor.kind, torch.float16), shape, parts)}

    def read_mixture(name: str, shape: Shape) -> dict[str, LazyTensor]:
        module, _, key = name.rpartition(".")
        keys = ["gate_proj", "up_proj"] if key == "gate_up_proj" else [key]
        tensors = [find(f"{module}.{x}" + ".weight" * (len(shape) == 3)) for x in keys]
        return {key: LazyTensor(torch.float16, shape, partial(_interleaved, tensors))}

    model = _empty_model(config)
    if "rope_freqs.weight" in stored:
        for frequencies in model.model.rotary_emb.buffers():
            frequencies /= _floats(stored["rope_freqs.weight"])
    return hash_model(config, _tensors(model, read_mixture if is_mixture else read))


def _strips(tensor: GgufTensor, rows: Tensor) -> Iterator[Tensor]:
    """Yield these rows of a matrix, as blocks if the release kept those, or else as floats."""
    for strip in rows.split(max(1, STRIP // tensor.shape[1])):
        yield tensor.data[strip] if tensor.kind in GGUF_KEPT else _floats(tensor, strip)
    discard(tensor.data)


def _interleaved(tensors: list[GgufTensor]) -> Iterator[Tensor]:
    """Yield one tensor in float16, or the experts of several, taking one from each in turn."""
    first = tensors[0]
    step = max(1, STRIP // first.shape[-1]) if len(first.shape) == 2 else 1
    for start in range(0, first.shape[0], step) if len(first.shape) > 1 else [None]:
        part = slice(None) if start is None else slice(start, start + step)
        yield from (_floats(tensor, part).half() for tensor in tensors)
    for tensor in tensors:
        discard(tensor.data)


def _floats(tensor: GgufTensor, rows: Tensor | slice = slice(None)) -> Tensor:
    import gguf

    data = tensor.data[rows]
    if dtype := GGUF_FLOATS.get(tensor.kind):
        return data.view(dtype)
    kind = gguf.GGMLQuantizationType[tensor.kind]
    return torch.from_numpy(gguf.dequantize(data.numpy(), kind)).half()


def _empty_model(config: Any) -> Any:
    with no_init_weights():  # the placeholder weights are never touched, so they take no RAM
        return AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, trust_remote_code=False
        )


def _tensors(model: Any, read: Reader) -> dict[str, LazyTensor]:
    """Return the parameters and buffers that the release's model had in place of `model`'s."""
    tensors, tied = buffers_of(model), model.config.tie_word_embeddings
    for path, module in model.named_modules():
        for key, empty in module.named_parameters(recurse=False):
            if tied and key == "weight" and module is model.get_output_embeddings():
                continue
            found = read(f"{path}.{key}", tuple(empty.shape))
            tensors |= {f"{path}.{name}": x for name, x in found.items()}
            for name, _ in module.named_buffers() if key not in found else ():
                del tensors[f"{path}.{name}"]  # a quantized module had no buffers
    return tensors
