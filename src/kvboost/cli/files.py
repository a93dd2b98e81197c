"""Reads and validates the files that commands are given."""

import gzip
import io
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from kvboost.chat.prompts import Prompt
from kvboost.errors import BudgetError, OptionError, PromptError
from kvboost.extras import require_extra
from kvboost.text.files import decode_text
from kvboost.text.prompt_files import parse_prompts

MAX_INPUT_BYTES = 64 << 20


def read_text(path: Path | None) -> str:
    """Return the text of a file, or of standard input if `path` is None. Either may be gzipped."""
    name = "standard input" if path is None else str(path)
    try:
        with sys.stdin.buffer if path is None else path.open("rb") as file:
            data = file.read(MAX_INPUT_BYTES + 1)
        if data.startswith(b"\x1f\x8b") and len(data) <= MAX_INPUT_BYTES:
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_INPUT_BYTES + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise PromptError(f"{name} is a damaged gzip file") from None
    except OSError as error:
        raise PromptError(f"cannot read {name}: {error.strerror}") from None
    if len(data) > MAX_INPUT_BYTES:
        raise PromptError(f"{name} is larger than the limit of {MAX_INPUT_BYTES >> 20} MiB")
    return decode_text(data, name)


def read_prompt(prompt: str | None, file: Path | None) -> str:
    """Return the prompt from the argument, the file or standard input."""
    if prompt is not None and file:
        raise PromptError("give either a prompt or --file, not both")
    if prompt is None and not file and (not sys.stdin or sys.stdin.isatty()):
        raise PromptError("give a prompt: as an argument, with --file, or on standard input")
    text = read_text(file) if prompt is None else prompt
    if not text:
        raise PromptError("the prompt is empty")
    return text


def read_prompts(path: Path) -> list[tuple[str, Prompt]]:
    return parse_prompts(read_text(path), str(path))


@contextmanager
def locate_errors(location: str, report: Callable[[str], None] | None = None) -> Iterator[None]:
    """Prefix an error about a prompt with its file and line. Also report it as progress."""
    if report:
        report(f"prefilling {location}")
    try:
        yield
    except (PromptError, BudgetError) as error:
        raise type(error)(f"{location}: {error}") from None


def check_plot(path: Path) -> None:
    """Validate the --plot path up front, so that a long run does not fail at its end."""
    require_extra("plot", "--plot")
    if path.suffix != ".png" or not path.parent.is_dir() or path.is_dir():
        raise OptionError(f"--plot needs a .png in a folder that exists: {path}")
