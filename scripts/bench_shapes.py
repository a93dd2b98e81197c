"""Compares each architecture's speed for an active weight with a Llama's, on random weights.

Run `python -m scripts.bench_shapes` from the project's root, or name some of the shapes. All the
models are in memory at once, which takes 10 GB, so that their rounds can be interleaved.
"""

import sys
import time
import warnings
from collections.abc import Callable
from statistics import median
from typing import Any

import torch
from transformers import AutoConfig

from kvboost import KVBoost
from kvboost.model.loaders.assemble import empty_model
from tests.models import byte_tokenizer, text

PROMPT_TOKENS, OUTPUT_TOKENS, ROUNDS, CONVERSATIONS = 512, 16, 3, 8
LLAMA = "Llama 3.2 1B"


def sizes(
    hidden: int, mlp: int, layers: int, heads: int, kv_heads: int, head_dim: int, vocab: int
) -> dict[str, Any]:
    return {
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "vocab_size": vocab,
        "tie_word_embeddings": True,
    }


GEMMA = {
    "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 2,
    "num_kv_shared_layers": 5,
    "use_double_wide_mlp": True,
    "vocab_size_per_layer_input": 262_144 * 10 // 35,
}
EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
DELTA = {"linear_num_key_heads": 16, "linear_num_value_heads": 16}
# Each has some of the model's layers, and the same share of its vocabulary.
SHAPES = {
    LLAMA: ("llama", sizes(2048, 8192, 4, 32, 8, 64, 128_256 * 4 // 16)),
    "Qwen3 1.7B": ("qwen3", sizes(2048, 6144, 7, 16, 8, 128, 151_936 * 7 // 28)),
    "Qwen3.5 0.8B": ("qwen3_5_text", sizes(1024, 3584, 12, 8, 2, 256, 248_320 * 12 // 24) | DELTA),
    "Gemma 4 E2B": ("gemma4_text", sizes(1536, 6144, 10, 8, 1, 256, 262_144 * 10 // 35) | GEMMA),
    "Qwen3 30B-A3B": ("qwen3_moe", sizes(2048, 6144, 3, 32, 4, 128, 151_936 * 3 // 48) | EXPERTS),
}


def random_model(name: str) -> Any:
    family, settings = SHAPES[name]
    model = empty_model(AutoConfig.for_model(family, **settings)).requires_grad_(False)
    model.tie_weights()
    # The length is a prime, so that no two rows are alike.
    noise = torch.randn(10_000_019, generator=torch.Generator().manual_seed(0)).bfloat16() / 50
    for key, x in model.named_parameters():
        for part in x.view(-1).split(len(noise)):
            part.copy_(noise[: len(part)] + ("norm" in key) / 2)
        noise = noise.roll(1_000_003)
    return model


def active_weights(model: Any) -> tuple[float, float]:
    """Return how many weights multiply each token of a prompt, and each token that is decoded.

    A prompt's tokens skip the LM head. They also skip the last layer with KV of its own, apart from
    that KV, and any layers after it.
    """
    config = model.config
    share = getattr(config, "num_experts_per_tok", 1) / (getattr(config, "num_experts", 1) or 1)
    layers = [
        sum(x.numel() * (share if "experts" in key else 1) for key, x in layer.named_parameters())
        for layer in model.model.layers
    ]
    last = len(layers) - getattr(config, "num_kv_shared_layers", 0) - 1
    attention = model.model.layers[last].self_attn
    for_kv = sum(getattr(attention, f"{x}_proj").weight.numel() for x in "qkv")
    return sum(layers[:last]) + for_kv, sum(layers) + model.lm_head.weight.numel()


def seconds(call: Callable[..., object], *arguments: Any) -> float:
    start = time.perf_counter()
    call(*arguments, ignore_eos=True)
    return time.perf_counter() - start


def rates(engine: KVBoost, seed: int) -> tuple[float, float, float]:
    """Return the tokens a second in prefill, in decoding, and in decoding several at once."""
    prompt = text(seed, PROMPT_TOKENS)
    prefill = seconds(engine.generate, prompt, 1)
    decoding = seconds(engine.generate, prompt, OUTPUT_TOKENS)  # a hit computes one token
    others = [text(100 * seed + number, 16) for number in range(CONVERSATIONS)]
    engine.generate_batch(others, 1)
    together = seconds(engine.generate_batch, others, OUTPUT_TOKENS)
    return (
        PROMPT_TOKENS / prefill,
        OUTPUT_TOKENS / decoding,
        CONVERSATIONS * OUTPUT_TOKENS / together,
    )


def main() -> None:
    warnings.simplefilter("ignore")
    engines, weights = {}, {}
    for name in dict.fromkeys([LLAMA, *(sys.argv[1:] or SHAPES)]):
        weights[name] = active_weights(model := random_model(name))
        options: dict[str, Any] = {"speculation": "off", "max_cache_bytes": "2GB", "consume": True}
        engines[name] = KVBoost(model, byte_tokenizer(), **options)
        engines[name].generate(text(0, 64), 2)
    rounds = [{name: rates(x, 1 + seed) for name, x in engines.items()} for seed in range(ROUNDS)]
    print("| shape | prefill | for each weight | decoding | for each weight | 8 at once |")
    print("|---|--:|--:|--:|--:|--:|")
    for name in engines:
        cells = [name]
        for n in range(2):
            shares = (
                x[name][n] * weights[name][n] / x[LLAMA][n] / weights[LLAMA][n] for x in rounds
            )
            cells += [f"{median(x[name][n] for x in rounds):.1f}/s", f"{median(shares):.0%}"]
        print(
            "|",
            " | ".join([*cells, f"{median(x[name][2] / x[name][1] for x in rounds):.1f}x"]),
            "|",
        )


if __name__ == "__main__":
    main()
