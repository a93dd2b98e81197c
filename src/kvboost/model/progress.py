"""Progress bars for the long steps of loading a model."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from transformers.utils.logging import tqdm

DELAY = 1.0  # seconds that a step runs before its bar appears


@contextmanager
def byte_progress(description: str, total: int) -> Iterator[Callable[[int], object]]:
    """Yield a callback that takes the number of bytes just done.

    The bar is drawn on standard error if that is a terminal, unless the progress bars of
    `transformers` are disabled.
    """
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda count: None
        return
    with tqdm(
        desc=description, total=total, unit="B", unit_scale=True, delay=DELAY, leave=False
    ) as bar:
        yield bar.update
