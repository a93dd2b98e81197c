"""`kvboost audit`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.table import Table
from rich.text import Text

from kvboost import checks
from kvboost.cli.engines import load_engine
from kvboost.cli.files import blamed_on, read_prompts
from kvboost.cli.flags import Given, Json, Model, with_flags
from kvboost.cli.terminal import out, print_json, print_table, printable, progress
from kvboost.options import DEFAULT_MODEL, Generation, Options
from kvboost.reports import Audit, Replay

_SUMMARY = "speedup", "approximate", "changed", "divergence"


@with_flags(options=Options)
def audit(
    options: Given,
    file: Annotated[Path, typer.Argument(help="JSON Lines of prompts, in the order sent.")],
    mode: Annotated[str, typer.Option(help="prefix_cache or chunk_kv_reuse.")] = "chunk_kv_reuse",
    max_new_tokens: Annotated[int, typer.Option(help="Tokens of each answer to compare.")] = 32,
    stop: Annotated[list[str] | None, typer.Option(help="End answers before this text.")] = None,
    tolerance: Annotated[float, typer.Option(help="Share of answers that may change.")] = 0.15,
    model: Model = DEFAULT_MODEL,
    as_json: Json = False,
) -> None:
    """Replay your prompts with reuse and without. Exits with 1 if the setting is flagged."""
    Generation.named({"mode": mode, "max_new_tokens": max_new_tokens, "stop": stop})
    checks.checked("tolerance", tolerance, checks.share)
    places, prompts = zip(*read_prompts(file), strict=True)
    with load_engine(model, options) as engine, progress() as report:
        for place, prompt in zip(places, prompts, strict=True):
            with blamed_on(place):  # all are checked before the long replay
                engine.explain(prompt, max_new_tokens)
        result = engine.audit(
            prompts, max_new_tokens, mode, tolerance=tolerance, stop=stop or (), on_progress=report
        )
    if as_json:
        plain = {"audited": _plain(result.audited), "recommended": _plain(result.recommended)}
        print_json({"passed": result.passed, **plain, "replays": [*map(_plain, result.replays)]})
    else:
        _show(result, model, places, tolerance)
    raise typer.Exit(0 if result.passed else 1)


def _plain(replay: Replay) -> dict[str, Any]:
    summary = {name: getattr(replay, name) for name in _SUMMARY}
    return summary | asdict(replay)


def _setting(replay: Replay) -> str:
    if not replay.recompute_strategy:
        return f"mode={replay.mode}"
    return (
        f"mode={replay.mode} recompute_strategy={replay.recompute_strategy} "
        f"recompute_ratio={replay.recompute_ratio:g}"
    )


def _show(result: Audit, model: str, places: tuple[str, ...], tolerance: float) -> None:
    from kvboost.api.audit import MOST_DIVERGENCE

    rows = [
        [
            f"{each.recompute_strategy} {each.recompute_ratio}"
            if each.recompute_strategy
            else each.mode,
            f"{each.speedup:.1f}x",
            str(each.approximate),
            f"{each.changed:.0%}",
            f"{each.divergence:.3f}",
            "passed" if each.passed else "flagged",
        ]
        for each in result.replays
    ]
    columns = ["setting", "first token", "approximate", "answers changed", "KL", ""]
    print_table(f"model {model}, prompts {len(places)}", columns, rows)
    out.print(
        f"A setting passes with at most {tolerance:.0%} of answers changed, and a KL of at most "
        f"{MOST_DIVERGENCE}."
    )
    if worst := result.audited.worst():
        table = Table("prompt", "full read", "with reuse", title="Worst cases", show_lines=True)
        for each in worst:
            cells = (
                f"{places[each.prompt]}\nKL {each.divergence:.3f}",
                *(x if x.strip() else "(empty)" for x in (each.full_text, each.reused_text)),
            )
            table.add_row(*(Text(printable(cell), overflow="fold") for cell in cells))
        out.print(table)
    if result.audited.recompute_strategy and not result.audited.approximate:
        out.print("No prompt used moved text, so this says nothing about its quality.")
    out.print(f"{'Passed' if result.passed else 'Flagged'}: {_setting(result.audited)}")
    out.print(f"Recommended: {_setting(result.recommended)}")
