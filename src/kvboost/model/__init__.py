"""Loads a model, probes what it supports, and runs forward passes on its `transformers` modules."""

from kvboost.model.factory import make_runner
from kvboost.model.layers.lora import Adapter, load_adapter
from kvboost.model.loaders.gguf_paths import gguf_path
from kvboost.model.loaders.identity import ModelIdentity
from kvboost.model.loaders.lock import LOADING
from kvboost.model.loaders.pretrained import (
    kv_bytes_per_token,
    load_model,
    load_pretrained,
    load_tokenizer,
)
from kvboost.model.loaders.source import load_recorded
from kvboost.model.loaders.tokenizer import add_end_tokens
from kvboost.model.runner.base import ModelRunner, is_out_of_memory
from kvboost.model.runner.kv_mover import KVMover
from kvboost.model.support import check_model

__all__ = [
    "LOADING",
    "Adapter",
    "KVMover",
    "ModelIdentity",
    "ModelRunner",
    "add_end_tokens",
    "check_model",
    "gguf_path",
    "is_out_of_memory",
    "kv_bytes_per_token",
    "load_adapter",
    "load_model",
    "load_pretrained",
    "load_recorded",
    "load_tokenizer",
    "make_runner",
]
