"""Loads a model and runs rows through its own `transformers` modules."""

from kvboost.model.fingerprint import fingerprint
from kvboost.model.load import best_device, kv_bytes_per_token, load_pretrained, load_tokenizer
from kvboost.model.runner import Output, Rows, Runner
from kvboost.model.support import check_model

__all__ = [
    "Output",
    "Rows",
    "Runner",
    "best_device",
    "check_model",
    "fingerprint",
    "kv_bytes_per_token",
    "load_pretrained",
    "load_tokenizer",
]
