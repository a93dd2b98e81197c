"""Writes a random model with Qwen2.5-3B's shapes, to benchmark without access to the Hub.

Run `python -m scripts.random_3b FOLDER` from the project's root.
"""

import sys
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, Qwen2Config

from tests.models import byte_tokenizer

# With this many, the benchmark's text takes about as many tokens as with a real model's tokenizer.
TRAINED_TOKENS = 4096

if __name__ == "__main__":
    tokenizer = byte_tokenizer().train_new_from_iterator(
        topics.values(), TRAINED_TOKENS, show_progress=False
    )
    config = Qwen2Config(
        vocab_size=151_936,
        hidden_size=2048,
        intermediate_size=11_008,
        num_hidden_layers=36,
        num_attention_heads=16,
        num_key_value_heads=2,
        tie_word_embeddings=True,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(sys.argv[1])
    tokenizer.save_pretrained(sys.argv[1])
