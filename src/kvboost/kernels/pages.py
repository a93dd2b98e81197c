"""Page-level memory management for weights and KV: huge pages, placement and `madvise`."""

import ctypes
import mmap
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from kvboost.kernels.reference import Matrix

HUGE_PAGE, ALIGNMENT = 2 << 20, 64


def weight_bytes(count: int) -> Tensor:
    """Allocate `count` bytes for weights, on huge pages if possible, which speed up decoding."""
    if sys.platform != "linux" or count < HUGE_PAGE // 4:
        return torch.empty(count, dtype=torch.uint8, device="cpu")
    memory = mmap.mmap(-1, count + HUGE_PAGE, mmap.MAP_PRIVATE)
    data = torch.frombuffer(memory, dtype=torch.uint8)
    start = -data.data_ptr() % HUGE_PAGE
    advise(data.data_ptr() + start, count, mmap.MADV_HUGEPAGE)
    return data[start : start + count]


def place_contiguously(
    matrices: Sequence[Matrix], memory: Tensor | None = None, *, copy: bool = True
) -> list[Matrix]:
    """Return the matrices placed end to end in `memory`, where a forward pass reads them fastest.

    Without `copy`, `memory` must already hold the weights by the time they are read.
    """
    if memory is None:
        size, device = aligned_size(matrices), matrices[0].weight.device if matrices else None
        is_host = not device or device.type == "cpu"
        memory = (
            weight_bytes(size) if is_host else torch.empty(size, dtype=torch.uint8, device=device)
        )
    placed = []
    for matrix in matrices:
        weight = matrix.weight
        view = memory[: weight.nbytes].view(weight.dtype).view(weight.shape)
        placed.append(replace(matrix, weight=view.copy_(weight) if copy else view))
        memory = memory[aligned_size([matrix]) :]
    return placed


def aligned_size(matrices: Sequence[Matrix]) -> int:
    """Return the bytes that `place_contiguously` needs for these matrices."""
    return sum(matrix.weight.nbytes + -matrix.weight.nbytes % ALIGNMENT for matrix in matrices)


def free_weight(weight: Tensor) -> None:
    """Empty a weight, and free its pages even if they belong to a larger file mapping."""
    discard(weight)
    weight.data = weight.new_empty(0)


def discard(weight: Tensor) -> None:
    """Free the pages of weights that will not be read again."""
    if sys.platform == "linux" and weight.is_cpu and weight.is_contiguous():
        advise(weight.data_ptr(), weight.nbytes, mmap.MADV_DONTNEED)


def free_pages(blocks: Tensor) -> None:
    """Free the pages of each `blocks[i]`, which must be contiguous and no longer needed."""
    if sys.platform == "linux" and blocks[0].nbytes >= mmap.PAGESIZE:
        for block in blocks:
            advise(block.data_ptr(), block.nbytes, mmap.MADV_DONTNEED)


def advise(address: int, count: int, advice: int) -> bool:
    """Call `madvise` on the pages wholly inside a range, and return whether the system accepted."""
    skipped = -address % mmap.PAGESIZE
    length = max(0, count - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
    return not _libc().madvise(ctypes.c_void_p(address + skipped), ctypes.c_size_t(length), advice)


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
