"""Loads a model, finds out what it allows, and runs rows through its own `transformers` modules."""

from kvboost.model.adapters import Adapter, load_adapter
from kvboost.model.choose import make_runner
from kvboost.model.fingerprint import fingerprint
from kvboost.model.load import (
    gguf_path,
    kv_bytes_per_token,
    load_model,
    load_pretrained,
    load_tokenizer,
)
from kvboost.model.moving import Mover
from kvboost.model.rotary import Scaling
from kvboost.model.runner import Carry, Output, Rows, Runner
from kvboost.model.support import check_model

__all__ = [
    "Adapter",
    "Carry",
    "Mover",
    "Output",
    "Rows",
    "Runner",
    "Scaling",
    "check_model",
    "fingerprint",
    "gguf_path",
    "kv_bytes_per_token",
    "load_adapter",
    "load_model",
    "load_pretrained",
    "load_tokenizer",
    "make_runner",
]
