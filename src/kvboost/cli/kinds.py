"""Draws the four kinds of prompt token (exact, moved, repaired, new) in the terminal."""

from collections import Counter
from collections.abc import Mapping, Sequence

from rich.text import Text

from kvboost.results import Span, TokenKind

# The glyphs differ too, so that a bar is legible without colour.
KIND_STYLES = {
    TokenKind.EXACT: ("█", "green"),
    TokenKind.MOVED: ("▓", "blue"),
    TokenKind.REPAIRED: ("▒", "yellow"),
    TokenKind.NEW: ("░", "red"),
}
BAR_WIDTH = 72


def count_kinds(spans: Sequence[Span]) -> Counter[TokenKind]:
    counts: Counter[TokenKind] = Counter()
    for span in spans:
        counts[span.kind] += span.end - span.start
    return counts


def bar(counts: Mapping[TokenKind, int], width: int) -> tuple[Text, Text]:
    """Return a bar of each kind's share of the prompt, and its legend.

    A kind with any tokens gets at least one cell.
    """
    width, total = min(width, BAR_WIDTH), sum(counts.values())
    cells = {kind: max(1, round(width * n / total)) for kind, n in counts.items() if n}
    cells[max(cells, key=cells.__getitem__)] += width - sum(cells.values())
    shares, legend = Text(), Text()
    for kind, (glyph, colour) in KIND_STYLES.items():
        shares.append(glyph * cells.get(kind, 0), colour)
        legend.append(glyph, colour).append(f" {counts.get(kind, 0):,} {kind}   ")
    legend.rstrip()
    return shares, legend
