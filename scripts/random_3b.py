"""Writes a random model with Qwen2.5-3B's shapes, to benchmark without access to the Hub.

Run `python -m scripts.random_3b FOLDER` from the project's root.
"""

import sys

import torch
from transformers import AutoModelForCausalLM, Qwen2Config

from tests.models import BOS, EOS, byte_tokenizer

if __name__ == "__main__":
    config = Qwen2Config(
        vocab_size=151_936,
        hidden_size=2048,
        intermediate_size=11_008,
        num_hidden_layers=36,
        num_attention_heads=16,
        num_key_value_heads=2,
        tie_word_embeddings=True,
        bos_token_id=BOS,
        eos_token_id=EOS,
    )
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(sys.argv[1])
    byte_tokenizer().save_pretrained(sys.argv[1])
