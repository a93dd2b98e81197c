"""Finds the GGUF file that a model's name stands for."""

import os
from pathlib import Path
from typing import Any

from transformers.utils.hub import cached_file

from kvboost.errors import ModelError, explained
from kvboost.options import Options


def gguf_path(name: str | os.PathLike[str], options: Options) -> Path | None:
    """Return the local path of the GGUF file that is named, or None for any other checkpoint."""
    if options.gguf_file:
        hub: dict[str, Any] = {"revision": options.revision or "main", "token": options.token}
        with explained(f"{name} does not give {options.gguf_file}"):
            return Path(str(cached_file(name, options.gguf_file, **hub)))
    path = Path(name)
    if path.suffix.lower() == ".gguf" and not path.exists():
        raise ModelError(f"there is no file {name}; for one on the hub, give gguf_file too")
    return path if os.path.isfile(path) else None  # noqa: PTH113, as that raises on a long name
