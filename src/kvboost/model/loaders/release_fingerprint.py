"""The fingerprint that KVBoost 0.1.0 gave a quantized checkpoint, under which it stored KV.

That release hashed the weights in the form in which it held them, and it expanded most quantized
types to 16 bits. This file reads a checkpoint as that release did. It shares no code with the
loaders, because they change and its results must not.
"""

import copy
import json
import logging
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoModelForCausalLM
from transformers.initialization import no_init_weights
from transformers.utils import quantization_config

from kvboost.cache.memory import free_host_memory
from kvboost.model.loaders.fingerprint import LazyTensor, buffers_of, fingerprint, hash_model

NOT_SERVED = b""  # in place of the fingerprint of a checkpoint that the release refused or misread
GGUF_FAMILIES = "llama", "qwen2", "qwen3", "gemma2", "gemma3", "phi3"  # it read these itself
GGUF_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
GGUF_KEPT = "Q8_0", "Q4_0"
AWQ_PARTS = "qweight", "qzeros", "scales"
STRIP = 1 << 21  # the number of weights that are expanded at a time

# Takes a parameter's name, and returns the tensors that stood for it, by their last name.
Reader = Callable[[str], dict[str, LazyTensor]]

log = logging.getLogger("kvboost")


def release_fingerprint(path: Path, config: Any, dtype: str) -> bytes | None:
    """Return the fingerprint of a GGUF file or a folder, or None if it cannot be computed now.

    `dtype` is the one in which `transformers` is asked to load a folder.
    """
    config = copy.deepcopy(config)
    vars(config).pop("quantization_config", None)
    try:
        return _of_folder(path, config, dtype) if path.is_dir() else _of_gguf(path, config)
    except FileNotFoundError:
        return NOT_SERVED
    except (MemoryError, OSError) as error:
        log.warning("any KV that KVBoost 0.1.0 stored for this model is not used: %a", str(error))
        return None
    except Exception:  # a tensor is missing, or `transformers` refuses the checkpoint
        return NOT_SERVED


def _of_folder(folder: Path, config: Any, dtype: str) -> bytes:
    settings = json.loads((folder / "config.json").read_bytes()).get("quantization_config") or {}
    if settings.get("quant_method") == "mxfp4":
        expanded = quantization_config.Mxfp4Config(dequantize=True)
        return _through_transformers(folder, config, dtype=dtype, quantization_config=expanded)
    if settings.get("quant_method") != "awq":
        return NOT_SERVED
    files = {"model.safetensors"}
    if (index := folder / "model.safetensors.index.json").exists():
        files = set(json.loads(index.read_bytes())["weight_map"].values())
    unread = {name: x for file in files for name, x in load_file(folder / file).items()}

    def read(name: str) -> dict[str, LazyTensor]:
        module, _, key = name.rpartition(".")
        keys = AWQ_PARTS if key == "weight" and f"{module}.qweight" in unread else [key]
        return {x: LazyTensor.of(unread.pop(f"{module}.{x}"), page_out=True) for x in keys}

    tensors = _tensors(_empty_model(config), read)
    # The release dropped any other tensor, such as an activation's scales, so its KV was wrong.
    if any(not name.endswith(("lm_head.weight", "inv_freq")) for name in unread):
        return NOT_SERVED
    return hash_model(config, tensors)


def _of_gguf(path: Path, config: Any) -> bytes:
    import gguf

    file = gguf.GGUFReader(path, "c")
    family = file.fields["general.architecture"].contents()
    if family not in GGUF_FAMILIES:
        expanded = quantization_config.GgufConfig(dequantize=True)
        return _through_transformers(
            path.parent,
            config,
            gguf_file=path.name,
            dtype=torch.float16,
            quantization_config=expanded,
        )
    stored = {tensor.name: tensor for tensor in file.tensors}
    kinds = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(kinds[family], config.num_hidden_layers)

    def read(name: str) -> dict[str, LazyTensor]:
        tensor = stored[names.get_name(name, (".weight", ".bias"))]
        key = name.rpartition(".")[2]
        if len(tensor.shape) == 1:  # Gemma's norm weights are stored with 1 added
            return {key: LazyTensor.of(_floats(tensor) - int(family.startswith("gemma")))}
        rows = np.arange(len(tensor.data))
        if family == "llama" and tensor.name.endswith(("attn_q.weight", "attn_k.weight")):
            rows = rows.reshape(-1, config.head_dim // 2, 2).swapaxes(1, 2).ravel()
        kind, shape = tensor.tensor_type.name, (len(rows), int(tensor.shape[0]))
        parts = partial(_strips, tensor, rows)
        if kind in GGUF_KEPT:
            blocks = shape[0], shape[1] // 32, gguf.GGML_QUANT_SIZES[tensor.tensor_type][1]
            return {"blocks": LazyTensor(torch.uint8, blocks, parts)}
        return {key: LazyTensor(GGUF_FLOATS.get(kind, torch.float16), shape, parts)}

    model = _empty_model(config)
    if "rope_freqs.weight" in stored:
        for frequencies in model.model.rotary_emb.buffers():
            frequencies /= _floats(stored["rope_freqs.weight"])
    return hash_model(config, _tensors(model, read))


def _strips(tensor: Any, rows: Any) -> Iterator[Tensor]:
    """Yield these rows of a GGUF matrix, as blocks if the release kept those, or else as floats."""
    step = max(1, STRIP // int(tensor.shape[0]))
    for start in range(0, len(rows), step):
        strip = rows[start : start + step]
        is_kept = tensor.tensor_type.name in GGUF_KEPT
        yield torch.from_numpy(tensor.data[strip]) if is_kept else _floats(tensor, strip)


def _floats(tensor: Any, rows: Any = slice(None)) -> Tensor:
    import gguf

    if dtype := GGUF_FLOATS.get(tensor.tensor_type.name):
        return torch.from_numpy(tensor.data[rows]).view(dtype)
    return torch.from_numpy(gguf.dequantize(tensor.data[rows], tensor.tensor_type)).half()


def _empty_model(config: Any) -> Any:
    with no_init_weights():  # the placeholder weights are never touched, so they take no RAM
        return AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, trust_remote_code=False
        )


def _tensors(model: Any, read: Reader) -> dict[str, LazyTensor]:
    """Return the parameters and buffers that the release's model had in place of `model`'s."""
    tensors, tied = buffers_of(model), model.config.tie_word_embeddings
    for path, module in model.named_modules():
        for key, _ in module.named_parameters(recurse=False):
            if tied and key == "weight" and module is model.get_output_embeddings():
                continue
            found = read(f"{path}.{key}")
            tensors |= {f"{path}.{name}": x for name, x in found.items()}
            for name, _ in module.named_buffers() if key not in found else ():
                del tensors[f"{path}.{name}"]  # a quantized module had no buffers
    return tensors


def _through_transformers(folder: Path, config: Any, **arguments: Any) -> bytes:
    """Expand the whole model, as the release had `transformers` do, if it fits in free memory."""
    with torch.device("meta"):
        needed = 2 * sum(x.numel() for x in _empty_model(config).parameters())
    if needed > 0.75 * free_host_memory():
        raise MemoryError(f"finding it takes {needed / 1e9:.1f} GB of free memory, once")
    return fingerprint(
        AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=False, **arguments)
    )
