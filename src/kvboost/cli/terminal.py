"""Input and output. Results go to standard output, progress to standard error."""

import json
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.text import Text

from kvboost.errors import PromptError
from kvboost.options import Options
from kvboost.text import decode_text

if TYPE_CHECKING:
    from kvboost.engine import KVBoost

LARGEST_INPUT = 64 << 20

out = Console(markup=False, emoji=False, highlight=False)
err = Console(markup=False, emoji=False, highlight=False, stderr=True)


def printable(text: str) -> str:
    """With control characters spelled out, so that text cannot command the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], text)


def print_json(value: Any) -> None:
    print(json.dumps(value))


def read_text(path: Path | None) -> str:
    """Of a file, or with None, of standard input."""
    name = "standard input" if path is None else str(path)
    try:
        with sys.stdin.buffer if path is None else path.open("rb") as file:
            data = file.read(LARGEST_INPUT + 1)
    except OSError as error:
        raise PromptError(f"cannot read {name}: {error.strerror}") from None
    if len(data) > LARGEST_INPUT:
        raise PromptError(f"{name} is larger than the limit of {LARGEST_INPUT >> 20} MiB")
    return decode_text(data, name)


def load_engine(model: str, options: dict[str, Any]) -> "KVBoost":
    Options.resolve(options)  # a bad option is refused before the slow import
    from kvboost.engine import KVBoost

    if not err.is_terminal:
        from transformers.utils import logging

        logging.disable_progress_bar()
    return KVBoost.from_pretrained(model, **options)


@contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """One line that is rewritten on a terminal, and appended to elsewhere."""
    if not err.is_terminal:
        yield err.print
        return
    with err.status("", refresh_per_second=2) as status:
        yield lambda message: status.update(Text(message))


def duration(milliseconds: float) -> str:
    return f"{milliseconds / 1000:.2f} s" if milliseconds >= 1000 else f"{milliseconds:.0f} ms"
