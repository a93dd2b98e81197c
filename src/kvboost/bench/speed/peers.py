"""Loads the peer engines that can run a model on this machine."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch

from kvboost.api import KVBoost, client_of
from kvboost.bench.speed.engines import EngineUnderTest
from kvboost.bench.speed.huggingface import transformers_peers
from kvboost.extras import has_extra, how_to_install
from kvboost.model import gguf_path, load_model


def why_no_llama(name: str, engine: KVBoost) -> str | None:
    """Return the reason why llama.cpp cannot be compared on this model, or None if it can."""
    if not has_extra("llama"):
        return f"it is not installed: run {how_to_install('llama')}"
    from kvboost.bench.speed.gguf_file import can_write

    has_file = gguf_path(name, engine.options) or can_write(client_of(engine).runner.config)
    if engine.device.type != "cpu" or not has_file:
        return "it is compared only on a CPU, with GGUF files and plain Llama models"
    return None


@contextmanager
def load_peers(
    name: str, engine: KVBoost, families: Sequence[str]
) -> Iterator[list[EngineUnderTest]]:
    """Yield every setting of the peer engines in `families`, on as many threads as `engine`."""

    def load(dtype: str | None) -> Any:
        return load_model(name, replace(engine.options, dtype=dtype))

    peers: list[EngineUnderTest] = []
    file = gguf_path(name, engine.options)  # of the peers, only llama.cpp runs a GGUF file as is
    threads = client_of(engine).runner.kernels.threads
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)  # PyTorch ignores a container's CPU quota
        if "llama.cpp" in families and not why_no_llama(name, engine):
            from kvboost.bench.speed.llama import llama_peers

            peers += stack.enter_context(llama_peers(file or load(None), engine.tokenizer, threads))
        if "transformers" in families and not file:
            models = [load(dtype).to(engine.device) for dtype in ("bfloat16", "float32")]
            peers += transformers_peers(models, engine.tokenizer)
        yield peers
