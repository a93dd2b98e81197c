"""Fetches a model and its tokenizer, and picks the device."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from kvboost.errors import ModelError, OptionError
from kvboost.model.support import check_config
from kvboost.options import Options


def load_pretrained(name: str | os.PathLike[str], options: Options) -> tuple[Any, Any]:
    """The stock model, on the CPU, and its tokenizer."""
    if not isinstance(name, str | os.PathLike):
        raise ModelError(f"a model is named by a string or a path, not by {type(name).__name__}")
    source = _source(options)
    _load_config(name, options)
    tokenizer = load_tokenizer(name, options)
    with _explained(f"the weights of {name} do not load"):
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            name, dtype=options.dtype or "auto", output_loading_info=True, **source
        )
    model, report = loaded
    if report["missing_keys"]:  # `transformers` would carry on with random ones
        raise ModelError(f"{name} lacks weights, such as {min(report['missing_keys'])}")
    return model, tokenizer


def kv_bytes_per_token(name: str, options: Options) -> int:
    """In 16 bits, from the configuration alone."""
    config = _load_config(name, options)
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return int(config.num_hidden_layers * 2 * config.num_key_value_heads * width * 2)


def _load_config(name: str | os.PathLike[str], options: Options) -> Any:
    with _explained(f"{name} is neither a model's folder nor a model that the hub gives"):
        config = AutoConfig.from_pretrained(name, **_source(options))
    check_config(config)
    return config


def load_tokenizer(name: str | os.PathLike[str], options: Options) -> Any:
    with _explained(f"the tokenizer of {name} does not load"):
        tokenizer = AutoTokenizer.from_pretrained(name, **_source(options))
    if not tokenizer.encode("a", add_special_tokens=False):
        raise ModelError(f"{name} has no tokenizer files")
    return tokenizer


def best_device(wanted: str | None) -> torch.device:
    """The wanted device if it is present, or else the best one if none is wanted."""
    counts = {
        "cuda": torch.cuda.device_count(),
        "mps": int(torch.backends.mps.is_available()),
        "cpu": 1,
    }
    present = [kind for kind, count in counts.items() if count]
    device = torch.device(wanted or present[0])
    if not 0 <= (device.index or 0) < counts.get(device.type, 0):
        raise OptionError(f"device {wanted} is not present; this machine has {', '.join(present)}")
    return device


def _source(options: Options) -> dict[str, Any]:
    return {
        "revision": options.revision or "main",
        "token": options.token,
        "trust_remote_code": options.trust_remote_code,
    }


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub, the file formats and the configs each raise their own
        reason = str(error).strip().partition("\n")[0]
        raise ModelError(f"{what}: {reason}") from error
