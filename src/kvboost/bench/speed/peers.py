"""Loads the peers that can race a model here."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch

from kvboost.api import KVBoost, client_of
from kvboost.bench.speed.contenders import Contender
from kvboost.bench.speed.stock import stock_peers
from kvboost.extras import has_extra, how_to_install
from kvboost.model import gguf_path, load_model


def why_no_llama(name: str, engine: KVBoost) -> str | None:
    if not has_extra("llama"):
        return f"it is not installed: run {how_to_install('llama')}"
    from kvboost.bench.speed.gguf_file import can_write

    has_file = gguf_path(name, engine.options) or can_write(client_of(engine).runner.config)
    if engine.device.type != "cpu" or not has_file:
        return "it is raced only on a CPU, with GGUF files and plain Llama models"
    return None


@contextmanager
def load_peers(name: str, engine: KVBoost, families: Sequence[str]) -> Iterator[list[Contender]]:
    def load(dtype: str | None) -> Any:
        return load_model(name, replace(engine.options, dtype=dtype))

    peers: list[Contender] = []
    file = gguf_path(name, engine.options)  # which only llama.cpp runs as it is
    threads = client_of(engine).runner.kernels.threads
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)  # PyTorch does not heed a container's limit
        if "llama.cpp" in families and not why_no_llama(name, engine):
            from kvboost.bench.speed.llama import llama_peers

            peers += stack.enter_context(llama_peers(file or load(None), engine.tokenizer, threads))
        if "transformers" in families and not file:
            models = [load(dtype).to(engine.device) for dtype in ("bfloat16", "float32")]
            peers += stock_peers(models, engine.tokenizer)
        yield peers
