"""A workaround for the interpreter of older Triton versions. Compiled kernels do not need it."""

from typing import Any

import triton
from packaging.version import Version


def fix_interpreter_loop_bounds() -> None:
    """Let the interpreter use a scalar tensor as the bound of a loop.

    Triton 3.6 calls `int` on a NumPy array of shape [1] for that, which NumPy 2.4 rejects. Triton
    3.9 does not.
    """
    if Version(triton.__version__).release >= (3, 9):
        return
    from triton.runtime import interpreter

    patch_tensor = interpreter._patch_lang_tensor  # noqa: SLF001

    def patch_tensor_and_index(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_tensor_and_index  # noqa: SLF001
