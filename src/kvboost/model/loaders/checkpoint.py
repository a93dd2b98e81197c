"""Finds the files of a checkpoint, in a folder or on the Hub."""

import json
import os
from pathlib import Path
from typing import Any

from transformers.utils.hub import cached_file

from kvboost.errors import ModelError, explained
from kvboost.options import Options

Name = str | os.PathLike[str]

LFS_POINTER = b"version https://git-lfs"
BYTE_ORDER_MARKS = b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff"


def hub_options(options: Options) -> dict[str, Any]:
    """Return the arguments with which `transformers` finds a model's files."""
    return {
        "revision": options.revision or "main",
        "token": options.token,
        "cache_dir": options.cache_dir,
        "subfolder": options.subfolder or "",
        "local_files_only": options.local_files_only,
        "force_download": options.force_download,
    }


class Checkpoint:
    """A model's folder or Hub repository. All files of a repository come from one commit."""

    def __init__(self, name: Name, options: Options) -> None:
        self.name, self.options = os.fspath(name), options
        self.hub_options = hub_options(options)
        is_local = os.path.isdir(self.name)  # noqa: PTH112, as that raises on a long name
        self.folder = Path(self.name, options.subfolder or "") if is_local else None
        if not is_local:
            with explained(f"{name} is neither a model's folder nor a model that the hub gives"):
                config = cached_file(self.name, "config.json", **self.hub_options)
            if config:
                depth = len(Path(options.subfolder or "").parts)
                self.hub_options["revision"] = Path(config).parents[depth].name

    def __str__(self) -> str:
        return f"{self.name}/{self.options.subfolder}" if self.options.subfolder else self.name

    @property
    def load_options(self) -> dict[str, Any]:
        """The arguments for the `from_pretrained` of an auto class."""
        return self.hub_options | {"trust_remote_code": self.options.trust_remote_code}

    def path(self, file: str) -> Path | None:
        """Return where a file is, after downloading it if need be, or None if there is none."""
        found = cached_file(
            self.name, file, _raise_exceptions_for_missing_entries=False, **self.hub_options
        )
        return Path(found) if found else None

    def json(self, file: str) -> dict[str, Any] | None:
        """Return the object in a JSON file, or None if there is no such file."""
        return read_json(path) if (path := self.path(file)) else None

    def glob(self, pattern: str) -> list[Path]:
        """Return the matching files of a local folder. A repository is not listed."""
        return sorted(self.folder.glob(pattern)) if self.folder else []


def read_json(path: Path) -> dict[str, Any]:
    check_downloaded(path)
    with explained(f"{path} is not valid JSON"):
        value = json.loads(path.read_bytes())
    if not isinstance(value, dict):
        raise ModelError(f"{path} must hold a JSON object, not {type(value).__name__}")
    return value


def check_downloaded(path: Path) -> None:
    """Raise `ModelError` if a file is only the pointer that Git leaves for a large file."""
    if _start_of(path).startswith(LFS_POINTER):
        raise ModelError(f"{path} is only a Git LFS pointer; run `git lfs pull` in its folder")


def check_plain_json(path: Path) -> dict[str, Any]:
    """Read a file that `transformers` reads too, whose own errors would not say what is wrong."""
    if _start_of(path).startswith(BYTE_ORDER_MARKS):
        raise ModelError(
            f"{path} starts with a byte order mark, which `transformers` cannot read; save it as "
            "UTF-8 without one"
        )
    return read_json(path)


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(len(LFS_POINTER))
