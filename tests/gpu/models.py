"""Small models with each kind of layer, of the fewest layers that have them all."""

from functools import partial

from scripts.small_models import small_model
from tests.models import tiny_model

SMALL = {"num_hidden_layers": 2, "num_key_value_heads": 1, "intermediate_size": 96}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "head_dim": 16}
LINEAR = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 16,
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 16),
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}


def _tiny(family, **settings):
    return tiny_model(family, **SMALL | settings).bfloat16()


MODELS = {
    "llama": partial(_tiny, "llama"),
    "qwen2": partial(_tiny, "qwen2"),
    "granite": partial(_tiny, "granite", residual_multiplier=0.9),
    "qwen3_moe": partial(_tiny, "qwen3_moe", **EXPERTS),
    "qwen3_5_text": partial(_tiny, "qwen3_5_text", **LINEAR),
    **{
        family: lambda family=family: small_model(family).bfloat16()
        for family in ("gemma4_text", "deepseek_v3", "gpt_oss", "bamba", "llama4_text", "gpt2")
    },
}
