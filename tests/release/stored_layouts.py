"""Models whose KV has a new layout, and the KV that a release stored for them in the old one.

With the release on PYTHONPATH, `python -m tests.release.stored_layouts` writes that KV to `STORED`.
"""

import os
from pathlib import Path

from kvboost import KVBoost
from scripts.small_models import small_model
from tests.models import byte_tokenizer
from tests.release.stored_kv import PROMPT, _floats

STORED = Path(__file__).with_name("stored_layouts")
FAMILIES = "gemma4_text deepseek_v2 mimo_v2_flash llama4_text gptj hunyuan_v1_dense gemma3n_text"
CASES = [*((family, 16) for family in FAMILIES.split()), ("gemma4_text", 8), ("gemma3n_text", 8)]


def start(family, bits, folder):
    """Start an engine on a model whose weights are the same bytes everywhere."""
    model = small_model(family)
    for name, x in model.named_parameters():
        x.copy_(_floats(name, *x.shape) + ("norm" in name))
    options = {"disk_cache_dir": folder, "kv_cache_bits": bits, "max_cache_bytes": "1MB"}
    return KVBoost(model, byte_tokenizer(), strict=False, device="cpu", **options)


if __name__ == "__main__":
    os.environ["KVBOOST_KERNELS"] = "pytorch"
    for case in CASES:
        with start(*case, STORED) as engine:
            engine.warm(PROMPT)
    (STORED / "kvboost-v1" / "lock").unlink(missing_ok=True)
