"""Compute kernels: C for CPUs, Triton for GPUs, and a PyTorch reference for each."""

import os
import shutil
import warnings
from functools import cache
from importlib.util import find_spec

import torch

from kvboost.errors import OptionError
from kvboost.kernels.build import native_status
from kvboost.kernels.formats import QuantFormat
from kvboost.kernels.layout import Layout
from kvboost.kernels.pages import aligned_size, discard, free_pages, free_weight, place_contiguously
from kvboost.kernels.quantized import Quantized
from kvboost.kernels.recurrent import RecurrenceParams
from kvboost.kernels.reference import (
    BLOCK,
    Activation,
    AttentionParams,
    Matrix,
    MatrixGroups,
    Part,
    ReferenceKernels,
)
from kvboost.step import Segment

__all__ = [
    "BLOCK",
    "Activation",
    "AttentionParams",
    "Layout",
    "Matrix",
    "MatrixGroups",
    "Part",
    "QuantFormat",
    "Quantized",
    "RecurrenceParams",
    "ReferenceKernels",
    "Segment",
    "aligned_size",
    "cpu_kernels",
    "discard",
    "free_pages",
    "free_weight",
    "kernels_for",
    "place_contiguously",
]


def kernels_for(device: torch.device, dtype: str | None) -> ReferenceKernels:
    """Return the kernels to use for a device and dtype.

    With `KVBOOST_KERNELS=triton`, a CPU runs the GPU kernels under Triton's interpreter.
    """
    requested = os.environ.get("KVBOOST_KERNELS")
    if requested == "triton" or (not requested and dtype != "float32" and _supports_triton(device)):
        return _triton_kernels(device)
    return cpu_kernels() if device.type == "cpu" and dtype != "float32" else ReferenceKernels()


def _supports_triton(device: torch.device) -> bool:
    """Return whether Triton can run: it needs bfloat16 matmuls, and a C compiler for launchers."""
    if device.type != "cuda" or not find_spec("triton"):
        return False
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    return bool(compiler) and torch.cuda.get_device_capability(device) >= (8, 0)


def _triton_kernels(device: torch.device) -> ReferenceKernels:
    if not find_spec("triton"):
        raise OptionError("KVBOOST_KERNELS is 'triton', which needs `pip install triton`")
    from kvboost.kernels.gpu import TritonKernels
    from kvboost.kernels.gpu.launch import INTERPRETED

    if device.type != "cuda" and not INTERPRETED:
        raise OptionError("KVBOOST_KERNELS is 'triton', which needs CUDA or TRITON_INTERPRET=1")
    return TritonKernels()


def cpu_kernels() -> ReferenceKernels:
    """Return the fastest kernels for this processor, unless `KVBOOST_KERNELS` names others."""
    requested = os.environ.get("KVBOOST_KERNELS")
    if requested == ReferenceKernels.name:
        return ReferenceKernels()
    try:
        from kvboost.kernels.native import NativeKernels, variants
        from kvboost.kernels.self_check import gives_right_results
    except ImportError:
        _warn_of_no_extension()
        return ReferenceKernels()
    if requested and requested not in variants():
        choices = ", ".join([*variants(), ReferenceKernels.name])
        raise OptionError(f"KVBOOST_KERNELS is {requested!r}, but this processor runs: {choices}")
    for variant in variants()[variants().index(requested) if requested else 0 :]:
        if gives_right_results(variant):
            return NativeKernels(variant)
        warnings.warn(
            f"KVBoost's {variant} kernels give wrong results on this processor, so it runs on "
            "slower ones. Please report this, with the output of `kvboost doctor`.",
            RuntimeWarning,
            stacklevel=2,
        )
    return ReferenceKernels()


@cache
def _warn_of_no_extension() -> None:
    warnings.warn(
        f"KVBoost runs on slower PyTorch kernels, since its C kernels are {native_status()}.",
        RuntimeWarning,
        stacklevel=2,
    )
