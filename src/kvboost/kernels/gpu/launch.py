"""What all Triton kernels share: how they are launched, and how a program finds its tile.

A kernel is compiled again for each new combination of its constants, and of its integers being 1 or
multiples of 16. So sizes that the model fixes are constants, and sizes that depend on the batch are
listed in `do_not_specialize` or read from memory.
"""

import threading
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvboost.kernels.gpu import compat

INTERPRETED: bool = triton.knobs.runtime.interpret
PROGRAMS = 512  # enough to fill a GPU
DTYPES = {
    torch.bfloat16: tl.bfloat16,
    torch.float16: tl.float16,
    torch.float32: tl.float32,
    torch.uint8: tl.uint8,
}

# Triton's interpreter keeps its state in globals, and tiers load KV in other threads.
_interpreter_lock = threading.Lock()

if INTERPRETED:
    compat.fix_interpreter()


def launch(
    kernel: Any, grid: tuple[int, ...], first: Tensor, *others: Any, warps: int = 4, stages: int = 2
) -> None:
    """Run a kernel on the device of its first argument."""
    options = {
        "num_warps": warps,
        "num_stages": stages,
        "maxnreg": min(255, 2048 // warps),  # unless told that it may use all, ptxas may spill
        "enable_fp_fusion": True,  # if unset, Triton 3.9 warns that its default will change
    }
    with torch.cuda.device(first.device) if first.is_cuda else _interpreter_lock:
        run_kernel(kernel, grid, (first, *others), options)


def run_kernel(
    kernel: Any, grid: tuple[int, ...], arguments: tuple[Any, ...], options: dict[str, int]
) -> None:
    kernel[grid](*arguments, **options)


def cdiv(size: int, step: int) -> int:
    return -(-size // step)


def padded(size: int) -> int:
    """Return the side of a tile that holds `size` values: a power of two that `tl.dot` accepts."""
    return max(16, 1 << (size - 1).bit_length())


def num_tiles(items: int, runs: int, tile: int) -> int:
    """Return the programs that `find_tile` needs for `items` that are divided among `runs`."""
    return items // tile + runs


@triton.jit
def find_tile(starts, runs, PER_ROW: tl.constexpr, TILE: tl.constexpr):
    """Return this program's run, its first item, and how many items it has, which may be none.

    A run is the rows of one sequence or one expert, from `starts[run]` to `starts[run + 1]`, and a
    row has `PER_ROW` items. The run's tiles are numbered from `first item // TILE + run`. That
    leaves some programs idle, but the host needs only the total to size the grid.
    """
    tile = tl.num_programs(0) - 1 - tl.program_id(0)  # backward: a prompt's end takes longest
    low, high = tile * 0, runs
    while high - low > 1:
        middle = (low + high) // 2
        is_reached = tl.load(starts + middle) * PER_ROW // TILE + middle <= tile
        low, high = tl.where(is_reached, middle, low), tl.where(is_reached, high, middle)
    start = tl.load(starts + low) * PER_ROW
    first = start + (tile - start // TILE - low) * TILE
    return low, first, tl.minimum(tl.load(starts + low + 1) * PER_ROW - first, TILE)
