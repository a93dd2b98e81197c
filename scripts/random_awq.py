"""Writes a random AWQ checkpoint with Qwen2.5-32B's layer shapes, for `kvboost bench streaming`.

Run `python -m scripts.random_awq FOLDER LAYERS` from the project's root. A layer takes 253 MB.
"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoTokenizer, Qwen2Config

from tests.awq_files import write_config
from tests.models import REAL

HIDDEN, INTERMEDIATE, KV, VOCABULARY, GROUP_SIZE = 5120, 27_648, 1024, 152_064, 128
SHAPES = {f"self_attn.{x}_proj": (HIDDEN, HIDDEN if x in "qo" else KV) for x in "qkvo"}
SHAPES |= {"mlp.gate_proj": (HIDDEN, INTERMEDIATE), "mlp.up_proj": (HIDDEN, INTERMEDIATE)}
SHAPES |= {"mlp.down_proj": (INTERMEDIATE, HIDDEN)}


def random_packed(rows: int, columns: int) -> torch.Tensor:
    """Return random 4-bit values, packed eight to an int32."""
    return torch.randint(-(2**31), 2**31, (rows, columns // 8), dtype=torch.int32)


def layer_tensors(number: int) -> dict[str, torch.Tensor]:
    tensors = {
        f"{x}_layernorm.weight": torch.ones(HIDDEN).half() for x in ("input", "post_attention")
    }
    for name, (inputs, outputs) in SHAPES.items():
        tensors[f"{name}.qweight"] = random_packed(inputs, outputs)
        tensors[f"{name}.qzeros"] = random_packed(inputs // GROUP_SIZE, outputs)
        tensors[f"{name}.scales"] = torch.full((inputs // GROUP_SIZE, outputs), 2e-3).half()
        if name.endswith(("q_proj", "k_proj", "v_proj")):
            tensors[f"{name}.bias"] = torch.zeros(outputs).half()
    return {f"model.layers.{number}.{name}": x for name, x in tensors.items()}


def non_layer_tensors() -> dict[str, torch.Tensor]:
    """Return the embeddings, the LM head and the final norm."""
    names = "model.embed_tokens.weight", "lm_head.weight"
    tensors = {
        x: torch.empty(VOCABULARY, HIDDEN, dtype=torch.half).uniform_(-0.03, 0.03) for x in names
    }
    return tensors | {"model.norm.weight": torch.ones(HIDDEN).half()}


def main(folder: Path, layers: int) -> None:
    torch.manual_seed(0)
    sizes = {"hidden_size": HIDDEN, "intermediate_size": INTERMEDIATE, "vocab_size": VOCABULARY}
    heads = {"num_attention_heads": 40, "num_key_value_heads": 8}
    config = Qwen2Config(num_hidden_layers=layers, **sizes, **heads)
    write_config(config, AutoTokenizer.from_pretrained(REAL), folder, GROUP_SIZE)
    files = {}
    for number in range(-1, layers):
        tensors = non_layer_tensors() if number < 0 else layer_tensors(number)
        save_file(tensors, folder / (file := f"part-{number + 1}.safetensors"))
        files |= dict.fromkeys(tensors, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
