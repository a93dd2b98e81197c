"""Checks that an installed wheel generates on its C kernels, and on torch's threads.

Run it from outside the checkout, with the Python that has the wheel. It downloads nothing.
"""

import re
import sys
import warnings
from importlib.metadata import files

import torch
from tokenizers import Tokenizer, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from kvboost import KVBoost
from kvboost.kernels.build import native_status

THREADS, WORDS = 2, 256


def main() -> None:
    warnings.filterwarnings("error", ".*KVBoost's", RuntimeWarning)  # any step down in speed
    print("The C kernels are", native_status())
    if bundled := [x for x in files("kvboost-engine") or () if re.match(r"lib[gi]?omp", x.name)]:
        sys.exit(f"the wheel bundles an OpenMP runtime: {bundled[0]}")
    from kvboost.kernels.native import NativeKernels, variants

    torch.set_num_threads(THREADS)
    kernels, nothing = NativeKernels(variants()[0]), torch.zeros(64)
    on_all = kernels.probe(nothing, 1)  # each thread that runs counts its own operations
    torch.set_num_threads(1)
    if on_all != THREADS * kernels.probe(nothing, 1):
        sys.exit(f"the kernels do not run on {THREADS} threads")

    torch.set_num_threads(THREADS)
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}
    config = AutoConfig.for_model("llama", vocab_size=WORDS, num_hidden_layers=2, **sizes)
    model = AutoModelForCausalLM.from_config(config).bfloat16().float().eval()
    words = models.WordLevel({f"w{n}": n for n in range(WORDS)}, "w0")
    tokenizer, prompt = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words)), [*range(3, 200)]
    with torch.inference_mode():
        expected = model(torch.tensor([prompt])).logits[0, -1]
    with KVBoost(model, tokenizer, device="cpu", max_cache_bytes="50MB") as engine:
        if engine.kernels != kernels.name:
            sys.exit(f"the engine runs on the {engine.kernels} kernels")
        result = engine.generate(prompt, 8, ignore_eos=True)
    torch.testing.assert_close(result.first_token_logits, expected, atol=0.02, rtol=0)
    print(f"Generated {len(result.token_ids)} tokens on the {kernels.name} kernels.")


if __name__ == "__main__":
    main()
