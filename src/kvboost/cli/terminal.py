"""Terminal output. Results go to standard output, and progress to standard error."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

out = Console(markup=False, emoji=False, highlight=False)
err = Console(markup=False, emoji=False, highlight=False, stderr=True, soft_wrap=True)

# Control characters but tab and newline, Unicode's line breaks, and what reorders text.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Escape control characters, so that untrusted text cannot control the terminal."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str) -> str:
    """Make a name or a message `printable`, and escape its line breaks, which could forge lines."""
    return printable(text).replace("\n", r"\n")


def print_json(value: Any) -> None:
    print(json.dumps(value, default=asdict))


def format_setting(setting: dict[str, Any]) -> str:
    return ", ".join(f"{name} {value}" for name, value in setting.items())


def print_table(title: str, rows: Sequence[Mapping[str, str]]) -> None:
    """Print rows that map column names to cells. A column whose cells are all empty is left out."""
    out.print(one_line(title))
    names = dict.fromkeys(name for row in rows for name in row)
    columns = [name for name in names if any(row.get(name) for row in rows)]
    table = Table(box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1), pad_edge=False)
    for number, column in enumerate(columns):
        table.add_column(column, justify="right" if number else "left", overflow="fold")
    for row in rows:
        table.add_row(*(row.get(column, "") for column in columns))
    (out if out.is_terminal else Console(width=200, markup=False)).print(table)


@contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """Yield a status callback. It rewrites one line on a terminal, and appends lines elsewhere."""
    if not err.is_terminal:
        yield lambda message: err.print(one_line(message))
        return
    with err.status("", refresh_per_second=2) as status:
        yield lambda message: status.update(Text(one_line(message)))


@contextmanager
def progress_bar() -> Iterator[Callable[[str, float], None]]:
    """Yield a callback that takes a message and the fraction done.

    The bar is redrawn only by the callback, so no refresh thread disturbs a timing.
    """
    if not err.is_terminal:
        yield lambda message, share: err.print(f"{share:4.0%} {one_line(message)}")
        return
    columns = BarColumn(20), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=err, transient=True, auto_refresh=False) as bar:
        task = bar.add_task("", total=1)
        yield lambda message, share: bar.update(
            task, description=one_line(message), completed=share, refresh=True
        )


def duration(milliseconds: float) -> str:
    return f"{milliseconds / 1000:.2f} s" if milliseconds >= 1000 else f"{milliseconds:.0f} ms"
