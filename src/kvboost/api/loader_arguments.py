"""Translates the arguments of `from_pretrained` in `transformers` into KVBoost's options."""

from collections.abc import Mapping
from typing import Any

from kvboost.checks import shown
from kvboost.errors import OptionError

RENAMED = {"torch_dtype": "dtype", "device_map": "device", "use_auth_token": "token"}
# These choose how `transformers` works, not what it computes, and KVBoost has its own way.
IGNORED = (
    "attn_implementation",
    "experts_implementation",
    "low_cpu_mem_usage",
    "resume_download",
    "use_cache",
    "use_fast",
    "use_kernels",
    "weights_only",
)
_QUANTIZE = "load a checkpoint that is quantized already, such as a GGUF or AWQ one"
_LOAD_IT = "load the model with `transformers`, and pass it to KVBoost(model, tokenizer)"
REFUSED = {
    "max_memory": "use weight_budget for the weights, and max_cache_bytes for the KV",
    "offload_folder": "use weight_budget, with spill_dir as the folder",
    "proxies": "set the HTTPS_PROXY environment variable",
    **dict.fromkeys(["tp_plan", "tp_size", "distributed_config"], "use tensor_parallel"),
    **dict.fromkeys(["load_in_4bit", "load_in_8bit", "quantization_config"], _QUANTIZE),
    **dict.fromkeys(["config", "generation_config", "state_dict", "key_mapping"], _LOAD_IT),
    **dict.fromkeys(["rope_scaling", "rope_parameters", "max_position_embeddings"], _LOAD_IT),
    **dict.fromkeys(["ignore_mismatched_sizes", "output_loading_info", "code_revision"], _LOAD_IT),
}
AUTOMATIC_MAPS = "auto", "balanced", "balanced_low_0", "sequential"


def as_options(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments under KVBoost's names, or raise `OptionError` with what to use."""
    options = {name: x for name, x in arguments.items() if name not in IGNORED}
    for name, advice in REFUSED.items():
        if (value := options.pop(name, None)) is not None and value is not False:
            raise OptionError(f"{name} is not an option of KVBoost; {advice}")
    for theirs, ours in RENAMED.items():
        if (value := options.pop(theirs, None)) is None:
            continue
        if options.get(ours) is not None:
            raise OptionError(f"{theirs} and {ours} set the same thing; give only {ours}")
        options[ours] = _device_of(value) if theirs == "device_map" else value
    return options


def _device_of(device_map: Any) -> str | None:
    """Return the one device of a `device_map`, or None if it leaves the choice open."""
    places = device_map.values() if isinstance(device_map, Mapping) else [device_map]
    devices = {f"cuda:{place}" if type(place) is int else str(place) for place in places}
    if len(devices) != 1 or "disk" in devices:
        raise OptionError(
            f"device_map must name one device, not {shown(device_map)}; use tensor_parallel for "
            "several GPUs, or weight_budget to offload layers"
        )
    return None if (device := devices.pop()) in AUTOMATIC_MAPS else device
