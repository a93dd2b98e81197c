"""Memory for weights, by the page."""

import ctypes
import mmap
import sys
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from kvboost.kernels.twins import Matrix

HUGE_PAGE = 2 << 20


def weight_bytes(count: int) -> Tensor:
    """On huge pages where the system has them, which a decoding step reads faster."""
    if sys.platform != "linux" or count < HUGE_PAGE // 4:
        return torch.empty(count, dtype=torch.uint8, device="cpu")
    memory = mmap.mmap(-1, count + HUGE_PAGE, mmap.MAP_PRIVATE)
    whole = torch.frombuffer(memory, dtype=torch.uint8)
    start = -whole.data_ptr() % HUGE_PAGE
    _advise(whole.data_ptr() + start, count, mmap.MADV_HUGEPAGE)
    return whole[start : start + count]


def laid_out(matrices: Sequence[Matrix]) -> list[Matrix]:
    """The same, end to end in one run of memory. A step reads them fastest in that order."""
    sizes = [matrix.weight.nbytes for matrix in matrices]
    parts = weight_bytes(sum(sizes)).split(sizes)
    return [
        replace(m, weight=part.view(m.weight.dtype).view(m.weight.shape).copy_(m.weight))
        for m, part in zip(matrices, parts, strict=True)
    ]


def give_up(weight: Tensor) -> None:
    """Empty a weight, and free its pages even if they belong to a file's larger mapping."""
    if sys.platform == "linux" and weight.is_cpu and weight.is_contiguous():
        _advise(weight.data_ptr(), weight.nbytes, mmap.MADV_DONTNEED)
    weight.data = weight.new_empty(0)


def free_pages(blocks: Tensor) -> None:
    """Each `blocks[i]` is dense, and holds nothing of use any more."""
    if sys.platform == "linux" and blocks[0].nbytes >= mmap.PAGESIZE:
        for block in blocks:
            _advise(block.data_ptr(), block.nbytes, mmap.MADV_DONTNEED)


def _advise(address: int, count: int, advice: int) -> None:
    """About the pages that lie wholly in the range. The system is free to refuse."""
    skipped = -address % mmap.PAGESIZE
    whole = max(0, count - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
    ctypes.CDLL(None).madvise(ctypes.c_void_p(address + skipped), ctypes.c_size_t(whole), advice)
