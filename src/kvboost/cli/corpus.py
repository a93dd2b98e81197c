"""Finds and reads the text files that a command prefills."""

# ruff: noqa: PTH112, PTH113  (unlike `Path`, `os.path` does not raise on an invalid name)

import os
from collections.abc import Iterator, Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kvboost.arrays import Ints
from kvboost.cli.files import read_text
from kvboost.cli.terminal import err, one_line
from kvboost.errors import PromptError

if TYPE_CHECKING:
    from kvboost.api import KVBoost

Warm = Annotated[
    list[Path] | None,
    typer.Option(help="Text file, or folder of them, to prefill into the cache first. Repeatable."),
]


def read_corpus(paths: Sequence[Path] | None) -> list[str]:
    """Return the texts of `--warm`. A named file is read only once, so it may be a pipe."""
    files: list[Path] = []
    for path in paths or ():
        files += text_files([path], "*") if os.path.isdir(path) else [path]
    texts = {file: read_text(file) for file in dict.fromkeys(files)}
    if paths and not any(texts.values()):
        raise PromptError("--warm names no text file")
    for file in (file for file, text in texts.items() if not text):
        _say_empty(file)
    return [text for text in texts.values() if text]


def tokenized(engine: "KVBoost", texts: Sequence[str]) -> list[list[int]]:
    return [part.tolist() for text in texts for part in parts_of(engine, text)]


def text_files(paths: Sequence[Path], pattern: str) -> Iterator[Path]:
    """Yield the text files among `paths` and in their folders.

    A file that is named directly must be text. In a folder, other files are skipped with a notice.
    """
    for path in paths:
        if not os.path.isdir(path):
            if not os.path.isfile(path) or not read_text(path).strip():
                raise PromptError(f"{path} is not a file with text in it")
            yield path
            continue
        for file in _walk(path, pattern):
            try:
                if read_text(file).strip():
                    yield file
                else:
                    _say_empty(file)
            except PromptError as error:
                err.print(f"Skipped: {one_line(str(error))}")


def _say_empty(file: Path) -> None:
    err.print(f"Skipped: {one_line(str(file))} is empty")


def _walk(top: Path, pattern: str) -> Iterator[Path]:
    """Yield the matching files under `top`, skipping hidden entries and links to folders."""
    for folder, folders, names in os.walk(top):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        files = (Path(folder, name) for name in sorted(names) if not name.startswith("."))
        yield from (file for file in files if fnmatch(file.name, pattern) and os.path.isfile(file))


def parts_of(engine: "KVBoost", text: str, is_passage: bool = False) -> list[Ints]:
    """Tokenize `text`, and split it into parts that fit the context length and the pool.

    The parts after the first can be reused as moved text.
    """
    from kvboost.api import client_of

    encoder = client_of(engine).inputs.encoder
    tokens, lead_in = encoder.tokenize(text), len(encoder.lead_in) if is_passage else 0
    max_tokens = max(1, min(engine.context_length, engine.cache_stats()["total_slots"]) - lead_in)
    return [tokens[start : start + max_tokens] for start in range(0, len(tokens), max_tokens)]
