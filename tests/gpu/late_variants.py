"""Prints the kernel variants that serving would compile after the warm-up, for several models.

Run `python -m tests.gpu.late_variants` without TRITON_INTERPRET. It needs no GPU.
"""

import gc
import json
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from triton.runtime import driver

from kvboost import KVBoost
from kvboost.model.loaders.gguf_weights import GgufBlocks
from tests.awq_files import write_awq
from tests.gpu.compile import StubDriver
from tests.gpu.models import MODELS
from tests.gpu.simulated import SimulatedDevice
from tests.kernels.weights import random_blocks
from tests.models import byte_tokenizer, text

LENGTHS, BATCHES = (10, 16, 17, 100, 257, 600, 1024, 5000), (1, 2, 3, 16, 17, 33, 64)


@contextmanager
def variants_launched(variants):
    """Run a simulated device, and note the key under which the JIT would look for each launch."""

    def note(kernel, grid, arguments, options):
        *_, bind = kernel.device_caches[StubDriver.architecture]
        variants.add(f"{kernel.__name__} {bind(*arguments, **options)[1:]}")

    device = SimulatedDevice(runs_kernels=False)
    device.on_triton_launch = note
    with pytest.MonkeyPatch.context() as patch, device.installed(patch):
        patch.setattr("kvboost.model.layers.fused._agree", lambda *_: True)  # no kernel has run
        yield


def late_variants(load, lengths=LENGTHS, batches=BATCHES):
    warm, used = set(), set()
    with variants_launched(warm):
        engine = load(device="cuda", max_cache_bytes="50MB", hybrid_moved_text=True)
    with variants_launched(used):
        for length in lengths:
            engine.generate(text(length, length), 3)
            moved = engine.generate([1, 2, *text(length, length), 3], 2)
        assert moved.moved_tokens
        engine.generate(text(0, 300), 1, prompt_logprobs=1)
        for size in batches:
            engine.generate_batch([text(size + n, 10 + 7 * n) for n in range(size)], 4)
    return {"warm": len(warm), "used": len(used), "late": sorted(used - warm)}


def report():
    tokenizer, cases = byte_tokenizer(), {}
    for name, graphs in (
        ("qwen2", True),
        ("qwen2", False),
        ("qwen3_moe", True),
        ("qwen3_5_text", True),
    ):
        model = MODELS[name](max_position_embeddings=16_384)
        cases[f"{name}, graphs {graphs}"] = late_variants(
            partial(KVBoost, model, tokenizer, cuda_graphs=graphs),
            (*LENGTHS, 16_000) if name == "qwen2" else LENGTHS,
        )
    with TemporaryDirectory() as folder:
        write_awq(MODELS["qwen2"](max_position_embeddings=8192).float(), tokenizer, Path(folder))
        cases["AWQ"] = late_variants(partial(KVBoost.from_pretrained, folder))

    # GGUF files often give the output head a format of its own. Only a pass with more logits than
    # MAX_PACKED_ROWS, as for `prompt_logprobs`, dequantizes that format.
    model = MODELS["qwen2"]()
    model.lm_head = GgufBlocks("Q8_0", random_blocks("Q8_0", *model.lm_head.weight.shape))
    load = partial(KVBoost, model, tokenizer, cuda_graphs=False)
    cases["quantized head"] = late_variants(load, [600], [17])
    return cases


if __name__ == "__main__":
    gc.freeze()  # each capture begins with a collection
    driver.set_active(StubDriver())
    print(json.dumps(report()))
