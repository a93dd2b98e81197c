"""Memory-maps the safetensors files of a checkpoint."""

import json
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor
from transformers.utils.hub import cached_file


def mapped_tensors(name: str, hub_options: dict[str, Any]) -> dict[str, Tensor]:
    """Return every tensor of a checkpoint by name, mapped but not yet read."""

    def fetch(file: str) -> Any:
        return cached_file(name, file, _raise_exceptions_for_missing_entries=False, **hub_options)

    files = {"model.safetensors"}
    if index := fetch("model.safetensors.index.json"):
        files = set(json.loads(Path(index).read_text())["weight_map"].values())
    paths = {file: fetch(file) for file in sorted(files)}
    if missing := [file for file, path in paths.items() if not path]:
        raise FileNotFoundError(f"there is no {missing[0]}")
    return {key: x for path in paths.values() for key, x in load_file(path).items()}
