"""Input and output. Results go to standard output, progress to standard error."""

import gzip
import io
import json
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from kvboost.errors import BudgetError, OptionError, PromptError
from kvboost.options import Options
from kvboost.text import Prompt, decode_text, parse_prompts

if TYPE_CHECKING:
    from kvboost.engine import KVBoost

LARGEST_INPUT = 64 << 20

out = Console(markup=False, emoji=False, highlight=False)
err = Console(markup=False, emoji=False, highlight=False, stderr=True, soft_wrap=True)


def printable(text: str) -> str:
    """With control characters spelled out, so that text cannot command the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], text)


def print_json(value: Any) -> None:
    print(json.dumps(value, default=asdict))


def listed(setting: dict[str, Any]) -> str:
    return ", ".join(f"{name} {value}" for name, value in setting.items())


def print_table(title: str, columns: list[str], rows: list[list[str]]) -> None:
    out.print(printable(title))
    table = Table(box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1), pad_edge=False)
    for number, column in enumerate(columns):
        table.add_column(column, justify="right" if number else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    (out if out.is_terminal else Console(width=200, markup=False)).print(table)


def read_text(path: Path | None) -> str:
    """Of a file, or with None, of standard input. Either may be gzipped."""
    name = "standard input" if path is None else str(path)
    try:
        with sys.stdin.buffer if path is None else path.open("rb") as file:
            data = file.read(LARGEST_INPUT + 1)
        if data.startswith(b"\x1f\x8b") and len(data) <= LARGEST_INPUT:
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(LARGEST_INPUT + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise PromptError(f"{name} is a damaged gzip file") from None
    except OSError as error:
        raise PromptError(f"cannot read {name}: {error.strerror}") from None
    if len(data) > LARGEST_INPUT:
        raise PromptError(f"{name} is larger than the limit of {LARGEST_INPUT >> 20} MiB")
    return decode_text(data, name)


def read_prompt(prompt: str | None, file: Path | None) -> str:
    """From the argument, the file or standard input."""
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
def blamed_on(place: str, report: Callable[[str], None] | None = None) -> Iterator[None]:
    """Names the file and line of a prompt that the model refuses."""
    if report:
        report(f"reading {printable(place)}")
    try:
        yield
    except (PromptError, BudgetError) as error:
        raise type(error)(f"{place}: {error}") from None


def refuse_lasting_tiers(options: dict[str, Any]) -> None:
    """For a command that empties the cache, or times it from empty."""
    resolved = Options.resolve(options)
    for name in ("disk_cache_dir", "remote_cache"):
        if getattr(resolved, name):
            raise OptionError(
                f"this command needs an empty cache: drop --{name.replace('_', '-')}, and unset "
                f"KVBOOST_{name.upper()}"
            )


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


@contextmanager
def progress_bar() -> Iterator[Callable[[str, float], None]]:
    """It is drawn only when told something, so that no thread runs during a timing."""
    if not err.is_terminal:
        yield lambda message, share: err.print(f"{share:4.0%} {printable(message)}")
        return
    columns = BarColumn(20), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=err, transient=True, auto_refresh=False) as bar:
        task = bar.add_task("", total=1)
        yield lambda message, share: bar.update(
            task, description=printable(message), completed=share, refresh=True
        )


def check_plot(path: Path) -> None:
    """Before the run, which is long."""
    if not find_spec("matplotlib"):
        raise OptionError("--plot needs matplotlib: run `pip install '.[plot]'` in the clone")
    if path.suffix != ".png" or not path.parent.is_dir() or path.is_dir():
        raise OptionError(f"--plot needs a .png in a folder that exists: {path}")


def duration(milliseconds: float) -> str:
    return f"{milliseconds / 1000:.2f} s" if milliseconds >= 1000 else f"{milliseconds:.0f} ms"
