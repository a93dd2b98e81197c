"""Memory for weights, by the page."""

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
    """On huge pages where the system has them, which a decoding step reads faster."""
    if sys.platform != "linux" or count < HUGE_PAGE // 4:
        return torch.empty(count, dtype=torch.uint8, device="cpu")
    memory = mmap.mmap(-1, count + HUGE_PAGE, mmap.MAP_PRIVATE)
    whole = torch.frombuffer(memory, dtype=torch.uint8)
    start = -whole.data_ptr() % HUGE_PAGE
    advise(whole.data_ptr() + start, count, mmap.MADV_HUGEPAGE)
    return whole[start : start + count]


def laid_out(
    matrices: Sequence[Matrix], memory: Tensor | None = None, *, copy: bool = True
) -> list[Matrix]:
    """The same, end to end in one run of memory. A step reads them fastest in that order."""
    memory, placed = weight_bytes(spaced_size(matrices)) if memory is None else memory, []
    for matrix in matrices:
        weight = matrix.weight
        own = memory[: weight.nbytes].view(weight.dtype).view(weight.shape)
        placed.append(replace(matrix, weight=own.copy_(weight) if copy else own))
        memory = memory[spaced_size([matrix]) :]
    return placed


def spaced_size(matrices: Sequence[Matrix]) -> int:
    return sum(each.weight.nbytes + -each.weight.nbytes % ALIGNMENT for each in matrices)


def give_up(weight: Tensor) -> None:
    """Empty a weight, and free its pages even if they belong to a file's larger mapping."""
    discard(weight)
    weight.data = weight.new_empty(0)


def discard(weight: Tensor) -> None:
    """Free the pages of some weights that will not be read again."""
    if sys.platform == "linux" and weight.is_cpu and weight.is_contiguous():
        advise(weight.data_ptr(), weight.nbytes, mmap.MADV_DONTNEED)


def free_pages(blocks: Tensor) -> None:
    """Each `blocks[i]` is dense, and holds nothing of use any more."""
    if sys.platform == "linux" and blocks[0].nbytes >= mmap.PAGESIZE:
        for block in blocks:
            advise(block.data_ptr(), block.nbytes, mmap.MADV_DONTNEED)


def advise(address: int, count: int, advice: int) -> bool:
    """About the pages that lie wholly in the range. The system is free to refuse."""
    skipped = -address % mmap.PAGESIZE
    whole = max(0, count - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
    return not _libc().madvise(ctypes.c_void_p(address + skipped), ctypes.c_size_t(whole), advice)


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
