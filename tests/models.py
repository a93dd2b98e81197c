"""Tiny random models, a byte tokenizer for them, and the stock model as the oracle."""

import random
from functools import cache

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BOS, EOS, VOCABULARY = 256, 257, 258
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "qwen2": {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1},
    "mistral": {"sliding_window": 150, "head_dim": 24, "num_key_value_heads": 1},
}


def tiny_model(family="llama", dtype=torch.float32, **changes):
    """Its weights are exact in bfloat16, and large enough that a wrong position or mask shows."""
    settings = {
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 88,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 1024,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
        "pad_token_id": None,
    }
    config = AutoConfig.for_model(family, **settings | FAMILIES.get(family, {}) | changes)
    model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval().requires_grad_(False)
    chance = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        values = 0.15 * torch.randn(parameter.shape, generator=chance) + ("norm" in name)
        parameter.copy_(values.bfloat16())
    return model


def byte_tokenizer(merges=()):
    """Each merge takes the place of one of the last bytes."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())[: 256 - len(merges)]
    alphabet += map("".join, merges)
    backend = Tokenizer(models.BPE({symbol: n for n, symbol in enumerate(alphabet)}, [*merges]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>"])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


@cache
def real_model(dtype=torch.float32):
    return AutoModelForCausalLM.from_pretrained(REAL, dtype=dtype)


@cache
def real_tokenizer():
    return AutoTokenizer.from_pretrained(REAL)


def text(seed, length):
    """Random token ids that every model here knows."""
    chance = random.Random(seed)
    return [chance.randrange(20, 256) for _ in range(length)]


@torch.inference_mode()
def stock_logits(model, ids, keep=1):
    return model(torch.tensor([ids]), logits_to_keep=keep).logits[0].float()


def assert_as_stock(model, prompt, result):
    """The result is what the stock model gives greedily when it reads the whole prompt."""
    logits = stock_logits(model, prompt + result.token_ids[:-1], len(result.token_ids))
    torch.testing.assert_close(result.first_token_logits, logits[0], atol=1e-3, rtol=0)
    assert result.token_ids == logits.argmax(-1).tolist()


def assert_no_leak(engine):
    stats = engine.cache_stats()
    assert stats["free_slots"] + stats["cached_slots"] == stats["total_slots"]
    if "total_states" in stats:
        assert stats["free_states"] + stats["snapshots"] == stats["total_states"]
