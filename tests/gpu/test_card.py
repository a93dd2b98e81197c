"""What only a real card can show: real sizes, and races between threads and streams."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from kvboost.kernels import AttentionParams, Layout, ReferenceKernels, Segment
from tests.families import stock
from tests.gpu.conftest import HAS_CARD
from tests.gpu.models import MODELS
from tests.models import text

pytestmark = pytest.mark.skipif(not HAS_CARD, reason="needs a CUDA device")
CONTEXT = 5000
ROWS = {
    "prefill": [np.arange(3000, CONTEXT)],
    "repair": [np.arange(3, CONTEXT, 7)],
    "question": [np.arange(CONTEXT - 40, CONTEXT)],
    "decoding": [np.array([x]) for x in (0, 63, 64, 2100, CONTEXT - 1)],
}


@pytest.mark.parametrize("window", [0, 1000])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim"), [(15, 5, 64), (16, 2, 128), (8, 1, 256)]
)
def test_long_attention_equals_the_reference(triton, device, heads, kv_heads, head_dim, window):
    slots = np.random.default_rng(0).permutation(5 * CONTEXT).reshape(5, CONTEXT)
    pool = torch.randn(2, kv_heads, slots.size, head_dim, device=device).bfloat16()
    params = AttentionParams(3 * head_dim**-0.5, window)  # sharp, so that a wrong key shows
    for name, indices in ROWS.items():
        segments = [Segment(*x, 1) for x in zip(slots, indices, strict=False)]
        shapes = [(1, n, sum(map(len, indices)), head_dim) for n in (heads, kv_heads, kv_heads)]
        inputs = [torch.randn(x, device=device).bfloat16().float() for x in shapes]
        outcomes = []
        for kernels, layer in (triton, pool.clone()), (ReferenceKernels(), pool.float()):
            layout = Layout(segments, kv_heads, device)
            out = kernels.attend(*inputs, layer, layout, params)
            outcomes.append((out, layout.attention_scores))
        torch.testing.assert_close(*outcomes, atol=0.03, rtol=0, msg=lambda x, y=name: f"{y}: {x}")


@pytest.mark.usefixtures("always_moves")
@pytest.mark.parametrize("speculation", ["off", "lookup"])
def test_threads_that_overflow_the_pool_into_the_tiers_get_right_exact_results(
    serve, tmp_path, speculation
):
    model, passages = MODELS["llama"]().float(), [text(n, 60) for n in range(40)]
    sizes = {"max_cache_bytes": 1000 * 128, "max_host_bytes": 2000 * 128, "chunk_size": 32}
    engine = serve(
        MODELS["llama"](),
        dtype=None,
        device="cuda",
        disk_cache_dir=tmp_path,
        heal=True,
        **sizes | {"speculation": speculation},
    )

    def ask(seed):
        chance = random.Random(seed)
        chosen = random.Random(chance.randrange(30)).sample(passages, 3)
        prompt = [x for passage in chosen for x in passage] + text(seed, 5)
        mode = chance.choice(["prefix_cache", "chunk_kv_reuse"])
        return prompt, engine.generate(prompt, 40, mode, ignore_eos=True, logprobs=0)

    def error_of(prompt, result):
        logits = stock(model, prompt + result.token_ids[:-1])[len(prompt) - 1 :]
        expected = logits.log_softmax(-1)[range(40), result.token_ids]
        return float((torch.tensor([x.logprob for x in result.logprobs]) - expected).abs().mean())

    with ThreadPoolExecutor(8) as threads:
        outcomes = list(threads.map(ask, range(200)))
    exact, moved = ([x for x in outcomes if x[1].exact == is_exact] for is_exact in (True, False))
    # The bound is tight enough to show KV that was computed after other text.
    assert max(error_of(*x) for x in exact) < 0.03 < np.median([error_of(*x) for x in moved])
    assert sum(result.cached_tokens >= 160 for _, result in exact) > 50  # the pool has room for 5
    assert all(tier["loaded_tokens"] for tier in engine.cache_stats()["tiers"].values())
