"""Reads the metadata of a GGUF model and maps its tensors, from one file or from several parts.

`gguf.GGUFReader` makes NumPy arrays of each token and each merge, which takes seconds.
"""

import mmap
import re
import struct
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvboost.errors import ModelError, explained

PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)  # in a split model's file names
STRING, ARRAY = 8, 9
NUMBERS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}  # value types, for `struct`


@dataclass(frozen=True)
class GgufTensor:
    kind: str  # the name of its ggml type, such as "Q4_K"
    shape: tuple[int, ...]  # in torch's order
    data: Tensor  # [*shape[:-1], bytes of a row] of uint8, mapped from the file

    def rows(self, part: slice) -> "GgufTensor":
        """Return a view of some rows of a matrix, or of some values of a vector of floats."""
        data = self.data.view(self.shape[0], -1)[part]
        shape = len(data), *self.shape[1:]
        return GgufTensor(self.kind, shape, data.view(*shape[:-1], -1))


@dataclass(frozen=True)
class GgufHeader:
    metadata: dict[str, Any]
    tensors: dict[str, GgufTensor]


def part_names(name: str) -> list[str]:
    """Return the names of all the files of a model, in order, from the name of any of them."""
    if not (match := PART.search(name)) or not 1 <= int(match[1]) <= int(match[2]):
        return [name]
    return [PART.sub(f"-{n + 1:05}-of-{match[2]}", name) for n in range(int(match[2]))]


def read_header(path: Path) -> GgufHeader:
    """Return the metadata and the tensors of the model that `path` holds, or is a part of."""
    paths = [path.with_name(name) for name in part_names(path.name)]
    if missing := [each for each in paths if not each.exists()]:
        raise ModelError(
            f"{missing[0]} is missing; put all {len(paths)} parts of the model in one folder"
        )
    parts = [_read_file(each) for each in paths]
    metadata = parts[0].metadata
    if len(paths) == 1 and (count := metadata.get("split.count", 1)) > 1:
        raise ModelError(
            f"{path} is one of {count} parts of a model; the parts must keep names that end like "
            f"-00001-of-{count:05}.gguf"
        )
    tensors: dict[str, GgufTensor] = {}
    total = metadata.get("split.tensors.count")
    for number, (each, part) in enumerate(zip(paths, parts, strict=True)):
        place = [part.metadata.get(f"split.{key}") for key in ("no", "count", "tensors.count")]
        repeats = not tensors.keys().isdisjoint(part.tensors)
        if len(paths) > 1 and (repeats or place != [number, len(paths), total]):
            raise ModelError(f"{each} is not part {number + 1} of this model; fetch it again")
        tensors |= part.tensors
    if len(paths) > 1 and len(tensors) != total:
        raise ModelError(
            f"the parts of {path} hold {len(tensors)} of its {total} tensors; fetch them again"
        )
    if "general.architecture" not in metadata:
        raise ModelError(f"{paths[0]} names no architecture, so it is not a model")
    return GgufHeader(metadata, tensors)


def _read_file(path: Path) -> GgufHeader:
    from gguf import GGML_QUANT_SIZES

    with explained(f"{path} is truncated, or is not a GGUF file that can be read"):
        with path.open("rb") as file:
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        cursor = _Cursor(data)
        magic, version, tensor_count, key_count = cursor.unpack("4sIQQ")
        if magic != b"GGUF" or version not in (2, 3):
            raise ValueError("it does not start like a little-endian GGUF file of version 2 or 3")
        metadata = {cursor.string(): cursor.value() for _ in range(key_count)}
        table = [cursor.tensor() for _ in range(tensor_count)]
        first = cursor.at + -cursor.at % metadata.get("general.alignment", 32)

        tensors, whole = {}, np.frombuffer(data, np.uint8)
        kinds = {kind.value: (kind.name, *sizes) for kind, sizes in GGML_QUANT_SIZES.items()}
        for name, shape, number, offset in table:
            if name in tensors:
                raise ValueError(f"it has two tensors named {name!a}")
            if number not in kinds:
                raise ModelError(
                    f"{name!a} of {path} has ggml type {number}, which is not supported; "
                    "use a file of a common type, such as Q4_K_M"
                )
            kind, block_weights, block_bytes = kinds[number]
            in_bytes = *shape[:-1], shape[-1] // block_weights * block_bytes
            if (end := first + offset + prod(in_bytes)) > len(data):
                raise ModelError(
                    f"{path} is truncated: it has {len(data):,} bytes, and {name!a} ends at "
                    f"{end:,}; fetch it again"
                )
            stored = torch.from_numpy(whole[first + offset : end].reshape(in_bytes))
            tensors[name] = GgufTensor(kind, shape, stored)
    return GgufHeader(metadata, tensors)


class _Cursor:
    """Reads the values of a header, one after another."""

    def __init__(self, data: mmap.mmap) -> None:
        self._data, self.at = data, 0

    def unpack(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from("<" + layout, self._data, self.at)
        self.at += struct.calcsize("<" + layout)
        return values

    def string(self) -> str:
        return self._strings(1)[0]

    def value(self) -> Any:
        (kind,) = self.unpack("I")
        return self._values(*self.unpack("IQ")) if kind == ARRAY else self._values(kind, 1)[0]

    def tensor(self) -> tuple[str, tuple[int, ...], int, int]:
        """Read a tensor's name, shape, ggml type and offset."""
        name, (rank,) = self.string(), self.unpack("I")
        *sizes, kind, offset = self.unpack(f"{rank}QIQ")
        return name, tuple(sizes[::-1]) or (1,), kind, offset

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == STRING:
            return self._strings(count)
        if kind not in NUMBERS:
            raise ValueError(f"its metadata has a value of type {kind}")
        return list(self.unpack(f"{count}{NUMBERS[kind]}"))

    def _strings(self, count: int) -> list[str]:
        data, end, length_at, strings = self._data, self.at, struct.Struct("<Q").unpack_from, []
        for _ in range(count):  # a header has up to a million, so everything here is a local
            start = end + 8
            if (end := start + length_at(data, end)[0]) > len(data):
                raise ValueError("a string runs past its end")
            strings.append(data[start:end].decode("utf-8", "backslashreplace"))
        self.at = end
        return strings
