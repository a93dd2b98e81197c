"""Records which files a model was loaded from, and tells whether they have changed since."""

import json
import os
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self
from weakref import WeakKeyDictionary

from transformers.utils import hub

from kvboost.model.loaders.checkpoint import Name, hub_options
from kvboost.model.loaders.gguf_header import part_names
from kvboost.model.loaders.gguf_paths import gguf_path
from kvboost.model.loaders.pretrained import load_pretrained
from kvboost.options import Options

# A file system's clock may be this coarse, so a younger file could change and keep its times.
SETTLE_SECONDS = 2
WEIGHT_SUFFIXES = {".safetensors", ".bin", ".pt", ".pth"}

Stamp = tuple[str, int, int, int, int]  # a file's path, inode, size, mtime_ns and ctime_ns

_sources: "WeakKeyDictionary[Any, Source]" = WeakKeyDictionary()


@dataclass(frozen=True)
class Source:
    """A GGUF file or a model's folder, as it was just before the model was loaded."""

    path: Path
    stamps: tuple[Stamp, ...]
    stamps_detect_changes: bool  # whether any change to the weights would show in the stamps

    @classmethod
    def of(cls, path: Path | None) -> Self | None:
        if not path:
            return None
        settled_ns, stamps = 1e9 * (time.time() - SETTLE_SECONDS), _stamps(path)
        is_settled = all(stamp[-1] < settled_ns for stamp in stamps)
        return cls(path.absolute(), stamps, bool(stamps) and is_settled)

    @property
    def has_changed(self) -> bool:
        return self.stamps != _stamps(self.path)


def load_recorded(name: Name, options: Options) -> tuple[Any, Any]:
    """Load a model and its tokenizer, and record the model's `Source`."""
    if not isinstance(name, str | os.PathLike):
        return load_pretrained(name, options)  # which refuses it
    options = _with_resolved_revision(name, options)
    if file := gguf_path(name, options):
        name, options = file, replace(options, gguf_file=None)
    before = Source.of(file or folder_of(name, options))
    model, tokenizer = load_pretrained(name, options)
    path = file or folder_of(name, options)
    if before and before.stamps and path and before.path == path.absolute():
        _sources[model] = before
    elif after := Source.of(path):  # it may only now have been downloaded
        _sources[model] = replace(after, stamps_detect_changes=False)
    return model, tokenizer


def source_of(model: Any) -> Source | None:
    """Return a model's source, or None for a model that the caller loaded."""
    return _sources.get(model)


def stamp_of(path: Path) -> Stamp:
    stat = path.stat()
    return str(path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def _with_resolved_revision(name: Name, options: Options) -> Options:
    """Ask the hub once for the revision's commit, so that cached files need no further request."""
    resolve = getattr(hub, "resolve_revision", None)  # older versions of `transformers` lack it
    if not resolve or str(name).lower().endswith(".gguf"):
        return options
    arguments = {key: getattr(options, key) for key in ("token", "cache_dir", "local_files_only")}
    return replace(options, revision=resolve(name, options.revision or "main", **arguments))


def folder_of(name: Name, options: Options) -> Path | None:
    """Return a model's folder, or None if it is not on this machine."""
    with suppress(OSError, ValueError):
        offline = {"local_files_only": True, "force_download": False}
        config = hub.cached_file(name, "config.json", **hub_options(options) | offline)
        return Path(str(config)).parent if config else None
    return None


def _stamps(path: Path) -> tuple[Stamp, ...]:
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):  # a bad index
        files = _files_of_folder(path) if path.is_dir() else _parts_of_gguf(path)
        return tuple(map(stamp_of, sorted(files)))
    return ()


def _parts_of_gguf(path: Path) -> set[Path]:
    return set(map(path.with_name, part_names(path.name)))


def _files_of_folder(folder: Path) -> set[Path]:
    """Return the files that may shape the weights, or none if some weights may lie elsewhere."""
    weights = {path for path in folder.iterdir() if path.suffix in WEIGHT_SUFFIXES}
    for index in folder.glob("*.index*.json"):
        weights |= {folder / x for x in json.loads(index.read_bytes())["weight_map"].values()}
    if not weights or "transformers_weights" in json.loads((folder / "config.json").read_bytes()):
        return set()
    return {*filter(Path.exists, weights), *folder.glob("*.json"), *folder.glob("*.py")}
