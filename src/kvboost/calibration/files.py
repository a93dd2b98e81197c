"""Writes the files of a run so that an interruption leaves none half written."""

from pathlib import Path


def write_whole(path: Path, data: bytes) -> None:
    partial = path.with_name(f"{path.name}.partial")
    partial.write_bytes(data)
    partial.replace(path)
