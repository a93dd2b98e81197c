"""Fast arithmetic: the C kernels for CPUs, and the plain PyTorch twin of each."""

import os
import shutil
import warnings
from functools import cache
from importlib.util import find_spec

import torch

from kvboost.errors import OptionError
from kvboost.kernels.layout import Layout
from kvboost.kernels.pages import discard, free_pages, give_up, laid_out, spaced_size
from kvboost.kernels.quantized import Code, Quantized
from kvboost.kernels.reference import BLOCK, Matrix, Part, ReferenceKernels, Scoring
from kvboost.step import Segment

__all__ = [
    "BLOCK",
    "Code",
    "Layout",
    "Matrix",
    "Part",
    "Quantized",
    "ReferenceKernels",
    "Scoring",
    "Segment",
    "cpu_kernels",
    "discard",
    "free_pages",
    "give_up",
    "kernels_for",
    "laid_out",
    "spaced_size",
]


def kernels_for(device: torch.device, dtype: str | None) -> ReferenceKernels:
    """With `KVBOOST_KERNELS=triton`, a CPU runs the GPU's kernels under Triton's interpreter."""
    wanted = os.environ.get("KVBOOST_KERNELS")
    if wanted == "triton" or (not wanted and dtype != "float32" and _suits_triton(device)):
        return _triton(device)
    return cpu_kernels() if device.type == "cpu" and dtype != "float32" else ReferenceKernels()


def _suits_triton(device: torch.device) -> bool:
    """It needs bfloat16 products, and a C compiler for its launchers."""
    if device.type != "cuda" or not find_spec("triton"):
        return False
    compiles = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    return bool(compiles) and torch.cuda.get_device_capability(device) >= (8, 0)


def _triton(device: torch.device) -> ReferenceKernels:
    if not find_spec("triton"):
        raise OptionError("KVBOOST_KERNELS is 'triton', which needs `pip install triton`")
    from kvboost.kernels.gpu import INTERPRETED, TritonKernels

    if device.type != "cuda" and not INTERPRETED:
        raise OptionError("KVBOOST_KERNELS is 'triton', which needs CUDA or TRITON_INTERPRET=1")
    return TritonKernels()


def cpu_kernels() -> ReferenceKernels:
    """The fastest kernels that this processor runs, unless `KVBOOST_KERNELS` names others."""
    wanted = os.environ.get("KVBOOST_KERNELS")
    if wanted == ReferenceKernels.name:
        return ReferenceKernels()
    try:
        from kvboost.kernels.native import NativeKernels, variants
    except ImportError:
        _warn_of_no_extension()
        return ReferenceKernels()
    if wanted and wanted not in variants():
        choices = ", ".join([*variants(), ReferenceKernels.name])
        raise OptionError(f"KVBOOST_KERNELS is {wanted!r}, but this processor runs: {choices}")
    return NativeKernels(wanted or variants()[0])


@cache
def _warn_of_no_extension() -> None:
    warnings.warn(
        "KVBoost's C kernels are not built, so it runs on slower PyTorch ones. "
        "Install a C compiler with OpenMP (gcc has it) and reinstall KVBoost.",
        RuntimeWarning,
        stacklevel=2,
    )
