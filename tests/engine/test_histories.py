"""Seeded histories of prompts that share, diverge, repeat, move and get evicted."""

import random
from functools import cache

import pytest
import torch
from torch.overrides import TorchFunctionMode

from kvboost.bench.prose import passages
from tests.bounds import assert_error_within_bound
from tests.models import FAMILIES, assert_no_leak, real_model, real_tokenizer, text, tiny_model

CASES = [(family, seed) for family in FAMILIES for seed in range(4)] + [("real", 0)]


@cache
def model_of(family, dtype=torch.float32):
    if family != "real":
        return tiny_model(family, dtype)
    return real_model() if dtype == torch.float32 else real_model(dtype)


class WideningProducts(TorchFunctionMode):
    """Multiplies bfloat16 matrices in float32 and rounds the result, as BF16 hardware does.

    On other processors, PyTorch's own bfloat16 product is several times slower.
    """

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function is not torch.nn.functional.linear:
            return function(*arguments, **keywords or {})
        return function(*(x if x is None else x.float() for x in arguments)).to(arguments[0].dtype)


@pytest.fixture(scope="module")
def stock_after():
    """Gives the stock model's logits after each text. A text and its prefixes share one pass."""
    known = {}

    @torch.inference_mode()
    def logits(model, texts):
        texts, rows = [*map(tuple, texts)], known.setdefault(model, {})
        while missing := set(texts) - rows.keys():
            longest = max(missing, key=len)
            prefixes = [x for x in missing if longest[: len(x)] == x]
            last_rows = torch.tensor([len(x) - 1 for x in prefixes])
            with WideningProducts():
                output = model(torch.tensor([longest]), logits_to_keep=last_rows, use_cache=False)
            rows.update(zip(prefixes, output.logits[0].float(), strict=True))
        return torch.stack([rows[x] for x in texts])

    return logits


def exact_results(serve, family, seed, dtype):
    """Plays a history. Returns the engine, and the prompts and results that claim exactness."""
    chance, real = random.Random(seed), family == "real"
    serving = {"model": (model := model_of(family))}
    if real:
        serving["tokenizer"] = tokenizer = real_tokenizer()
        pieces = [tokenizer.encode(each)[:70] for each in passages(tokenizer, 6)]
    else:
        pieces = [text(n, chance.randrange(30, 90)) for n in range(6)]
    key_values = sum(layer.self_attn.k_proj.out_features for layer in model.model.layers)
    token_bytes = 2 * key_values * (4 if dtype else 2)
    engine = serve(
        **serving,
        dtype=dtype,
        chunk_size=(16, 5, 128, 32)[seed],
        chunk_strategy=("fixed", "semantic", "adaptive", "document")[(seed + len(family)) % 4],
        recompute_strategy=("auto", "cacheblend", "auto", "selective")[seed],
        max_step_tokens=(64, 512, 7, 33)[seed],
        max_chunks=(None, None, None, 12)[seed],
        max_cache_bytes=560 * token_bytes,
    )
    assert engine.support.bytes_per_token == token_bytes
    said, results, approximate = [pieces[0]], [], 0

    def next_prompt():
        earlier = chance.choice(said[-5:])
        return chance.choice(
            [
                earlier,
                earlier[: chance.randint(1, len(earlier))],
                earlier[: chance.randint(0, len(earlier))] + chance.choice(pieces),
                earlier + chance.choice(pieces)[: chance.randint(1, 20)],
                [token for piece in chance.sample(pieces, 3) for token in piece],
            ]
        )[:240]

    for _ in range(22 if real else 40):
        prompts = [next_prompt() for _ in range(chance.choice([1, 1, 3]))]
        if chance.random() < 0.15:
            engine.warm(prompts[0], chance.choice([0, 9]))
        mode = chance.choice(["prefix_cache", "chunk_kv_reuse"])
        batch = engine.generate_batch(prompts, chance.randint(1, 5), mode)
        for prompt, result in zip(prompts, batch, strict=True):
            said += [prompt, prompt + result.token_ids]
            assert result.exact or mode == "chunk_kv_reuse"
            approximate += not result.exact
            results += [(prompt, result)] * result.exact
        assert_no_leak(engine)
    stats = engine.cache_stats()
    assert min(stats["evictions"], stats["cache_hits"], approximate) > 0
    return engine, results


@pytest.mark.parametrize(("family", "seed"), CASES)
def test_exact_reuse_equals_the_stock_model_in_float32(serve, stock_after, family, seed):
    _, results = exact_results(serve, family, seed, "float32")
    texts = [prompt + x.token_ids[:n] for prompt, x in results for n in range(x.generated_tokens)]
    stock = stock_after(model_of(family), texts).split([x.generated_tokens for _, x in results])
    for (_, result), logits in zip(results, stock, strict=True):
        torch.testing.assert_close(result.first_token_logits, logits[0], atol=1e-3, rtol=0)
        assert result.token_ids == logits.argmax(-1).tolist()


@pytest.mark.parametrize(("family", "seed"), CASES)
def test_the_native_path_is_closer_to_float32_than_stock_bfloat16(serve, stock_after, family, seed):
    engine, results = exact_results(serve, family, seed, None)
    assert engine.kernels != "pytorch"
    for prompt, result in results:
        alone = engine.generate(prompt, result.generated_tokens, "baseline")
        assert torch.equal(alone.first_token_logits, result.first_token_logits)
        assert alone.token_ids == result.token_ids
    prompts = [prompt for prompt, _ in results]
    expected = stock_after(model_of(family), prompts)
    ours = (torch.stack([x.first_token_logits for _, x in results]) - expected).abs()
    stock = (stock_after(model_of(family, torch.bfloat16), prompts) - expected).abs()
    assert ours.mean() <= stock.mean()
    assert_error_within_bound(ours.max(), stock.max())
