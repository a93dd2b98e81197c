"""Reads a prompt file that is CSV with a "prompt" column, as spreadsheets save it."""

import csv
import io
from itertools import islice
from typing import Any

from kvboost.errors import PromptError

DELIMITERS = ",;\t|"
MAX_TITLE_LINES = 10  # above the header


def prompt_rows(text: str, name: str) -> list[tuple[str, Any]] | None:
    """Return a location and a record for each row, or None if the text is not such a table."""
    if not (header := _find_header(text, name)):
        return None
    skipped, delimiter, columns = header
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    lines = islice(io.StringIO(text), skipped, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    rows, location = [], f"{name}, line {skipped + 1}"
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(columns) :]):
                raise csv.Error(
                    f"more cells than the header; quote a prompt that has {delimiter!r}"
                )
            if any(cell.strip() for cell in cells) and _names(cells) != columns:
                row = dict(zip(columns, cells, strict=False))
                if not row.get("prompt"):
                    raise PromptError(f'{location}: the "prompt" cell is empty')
                rows.append(
                    (location, {key: row.get(key) for key in ("prompt", "system", "tools")})
                )
            location = f"{name}, line {skipped + reader.line_num + 1}"
    except csv.Error as error:
        raise PromptError(f"{location}: not CSV ({error})") from None
    return rows


def _find_header(text: str, name: str) -> tuple[int, str, list[str]] | None:
    """Return the number of lines up to and including the header, its delimiter and its names."""
    start = text[:10_000].lstrip()
    is_named_so = name.lower().removesuffix(".gz").endswith((".csv", ".tsv"))
    if start.startswith(("{", "[")) and not is_named_so:
        return None
    for number, line in enumerate(islice(io.StringIO(text[:10_000]), MAX_TITLE_LINES), 1):
        if start.startswith('"') and line.strip().lower() == '"prompt"' and not is_named_so:
            return None  # JSON Lines of strings
        readings = [
            (x, _names(next(csv.reader([line], delimiter=x, skipinitialspace=True), [])))
            for x in DELIMITERS
        ]
        if found := [reading for reading in readings if "prompt" in reading[1]]:
            return number, *max(found, key=lambda reading: len(reading[1]))
        if start.startswith('"') and not is_named_so:
            return None
    if is_named_so and start and not start.startswith(("{", "[", '"')):
        raise PromptError(f'{name} has no header with a column called "prompt"')
    return None


def _names(cells: list[str]) -> list[str]:
    return [cell.strip().lower() for cell in cells]
