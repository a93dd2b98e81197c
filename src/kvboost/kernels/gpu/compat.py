"""Corrections to Triton's interpreter. Compiled kernels do not need them."""

from typing import Any

import numpy as np
import triton
import triton.language as tl
from packaging.version import Version


def fix_interpreter() -> None:
    from triton.runtime import interpreter

    _fix_bfloat16(interpreter)
    if Version(triton.__version__).release < (3, 9):
        _fix_loop_bounds(interpreter)


def _fix_bfloat16(interpreter: Any) -> None:
    """Give bfloat16 the arithmetic of a GPU.

    The interpreter holds it as integers. It truncates where a GPU rounds, and multiplies matrices
    of it as integers.
    """
    builder = interpreter.InterpreterBuilder
    cast, dot = builder.cast_impl, builder.create_dot

    def widened(x: Any) -> Any:
        if x.dtype.scalar != tl.bfloat16:
            return x
        data = (x.data.astype(np.uint32) << 16).view(np.float32)
        return interpreter.TensorHandle(data, tl.float32)

    def rounding_cast(self: Any, x: Any, dtype: Any) -> Any:
        if dtype.scalar != tl.bfloat16:
            return cast(self, widened(x), dtype)
        bits = widened(x).data.astype(np.float32).view(np.uint32)
        nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        return interpreter.TensorHandle(nearest_even.astype(np.uint16), tl.bfloat16)

    builder.cast_impl = rounding_cast
    builder.create_dot = lambda self, a, b, *rest: dot(self, widened(a), widened(b), *rest)


def _fix_loop_bounds(interpreter: Any) -> None:
    """Let a scalar tensor be the bound of a loop.

    Triton 3.6 calls `int` on a NumPy array of shape [1] for that, which NumPy 2.4 rejects.
    """
    patch_tensor = interpreter._patch_lang_tensor  # noqa: SLF001

    def patch_tensor_and_index(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_tensor_and_index  # noqa: SLF001
