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

HIDDEN, INNER, KV, VOCABULARY, GROUP = 5120, 27_648, 1024, 152_064, 128
SHAPES = {f"self_attn.{x}_proj": (HIDDEN, HIDDEN if x in "qo" else KV) for x in "qkvo"}
SHAPES |= {"mlp.gate_proj": (HIDDEN, INNER), "mlp.up_proj": (HIDDEN, INNER)}
SHAPES |= {"mlp.down_proj": (INNER, HIDDEN)}


def words(rows: int, columns: int) -> torch.Tensor:
    return torch.randint(-(2**31), 2**31, (rows, columns // 8), dtype=torch.int32)


def layer(number: int) -> dict[str, torch.Tensor]:
    own = {f"{x}_layernorm.weight": torch.ones(HIDDEN).half() for x in ("input", "post_attention")}
    for name, (inputs, outputs) in SHAPES.items():
        own[f"{name}.qweight"] = words(inputs, outputs)
        own[f"{name}.qzeros"] = words(inputs // GROUP, outputs)
        own[f"{name}.scales"] = torch.full((inputs // GROUP, outputs), 2e-3).half()
        if name.endswith(("q_proj", "k_proj", "v_proj")):
            own[f"{name}.bias"] = torch.zeros(outputs).half()
    return {f"model.layers.{number}.{name}": x for name, x in own.items()}


def ends() -> dict[str, torch.Tensor]:
    names = "model.embed_tokens.weight", "lm_head.weight"
    own = {
        x: torch.empty(VOCABULARY, HIDDEN, dtype=torch.half).uniform_(-0.03, 0.03) for x in names
    }
    return own | {"model.norm.weight": torch.ones(HIDDEN).half()}


def main(folder: Path, layers: int) -> None:
    torch.manual_seed(0)
    sizes = {"hidden_size": HIDDEN, "intermediate_size": INNER, "vocab_size": VOCABULARY}
    heads = {"num_attention_heads": 40, "num_key_value_heads": 8}
    config = Qwen2Config(num_hidden_layers=layers, **sizes, **heads)
    write_config(config, AutoTokenizer.from_pretrained(REAL), folder, GROUP)
    files = {}
    for number in range(-1, layers):
        tensors = ends() if number < 0 else layer(number)
        save_file(tensors, folder / (file := f"part-{number + 1}.safetensors"))
        files |= dict.fromkeys(tensors, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
