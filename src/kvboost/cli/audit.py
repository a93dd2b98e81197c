"""`kvboost audit`: measures how KV reuse changes the outputs for a file of prompts."""

from dataclasses import asdict
from typing import Annotated, Any

import typer
from rich.table import Table
from rich.text import Text

from kvboost import checks
from kvboost.cli.corpus import Warm, read_corpus, tokenized
from kvboost.cli.engines import load_engine, load_quantized
from kvboost.cli.files import locate_errors, read_prompts
from kvboost.cli.flags import FlagValues, Json, Model, PromptFile, Quantized, with_flags
from kvboost.cli.terminal import out, print_json, print_table, printable, progress
from kvboost.options import DEFAULT_MODEL, Generation, Options
from kvboost.reports import Audit, QuantizedLoss, Replay

_SUMMARY = "speedup", "approximate", "changed", "divergence", "reply_divergence", "same_top_token"


@with_flags(options=Options)
def audit(
    options: FlagValues,
    file: PromptFile,
    mode: Annotated[
        str, typer.Option(help="Cache mode to audit: prefix_cache or chunk_kv_reuse.")
    ] = "chunk_kv_reuse",
    max_new_tokens: Annotated[
        int, typer.Option(help="Number of output tokens to compare for each prompt.")
    ] = 32,
    stop: Annotated[
        list[str] | None,
        typer.Option(help="Stop string: each output ends just before it. Repeatable."),
    ] = None,
    tolerance: Annotated[
        float,
        typer.Option(help="Largest fraction of outputs that may change for a setting to pass."),
    ] = 0.15,
    model: Model = DEFAULT_MODEL,
    as_json: Json = False,
    warm: Warm = None,
    quantized: Quantized = None,
) -> None:
    """Measure how KV reuse changes the outputs for your prompts.

    Each prompt is run with reuse and with a full prefill, and a setting is recommended. Exits with
    status 1 if the current setting does not pass.
    """
    Generation.named({"mode": mode, "max_new_tokens": max_new_tokens, "stop": stop})
    checks.checked("tolerance", tolerance, checks.fraction)
    locations, prompts = zip(*read_prompts(file), strict=True)
    texts = read_corpus(warm)
    with (
        load_engine(model, options) as engine,
        load_quantized(quantized, options) as other,
        progress() as report,
    ):
        for location, prompt in zip(locations, prompts, strict=True):
            with locate_errors(location):  # validate every prompt before the long replay
                engine.explain(prompt, max_new_tokens)
        result = engine.audit(
            prompts,
            max_new_tokens,
            mode,
            tolerance=tolerance,
            stop=stop or (),
            on_progress=report,
            warm=tokenized(engine, texts),
            quantized=other,
        )
    if as_json:
        plain = {"audited": _to_dict(result.audited), "recommended": _to_dict(result.recommended)}
        replays = {"replays": [*map(_to_dict, result.replays)], "quantized": result.quantized}
        print_json({"passed": result.passed, **plain, **replays})
    else:
        _show(result, model, locations, tolerance)
    raise typer.Exit(0 if result.passed else 1)


def _to_dict(replay: Replay) -> dict[str, Any]:
    summary = {name: getattr(replay, name) for name in _SUMMARY}
    return summary | asdict(replay)


def _setting(replay: Replay) -> str:
    if not replay.recompute_strategy:
        return f"mode={replay.mode}"
    return (
        f"mode={replay.mode} recompute_strategy={replay.recompute_strategy} "
        f"recompute_ratio={replay.recompute_ratio:g}"
    )


def _loss_cells(loss: Replay | QuantizedLoss) -> dict[str, str]:
    return {
        "reply KL": f"{loss.reply_divergence:.4f}",
        "same top token": f"{loss.same_top_token:.1%}",
        "outputs changed": f"{loss.changed:.0%}",
    }


def _row(replay: Replay) -> dict[str, str]:
    strategy = replay.recompute_strategy
    return {
        "setting": f"{strategy} {replay.recompute_ratio}" if strategy else replay.mode,
        "TTFT speed-up": f"{replay.speedup:.1f}x",
        "approximate prompts": str(replay.approximate),
        **_loss_cells(replay),
        "first-token KL": f"{replay.divergence:.3f}",
        "": "passed" if replay.passed else "flagged",
    }


def _show(result: Audit, model: str, locations: tuple[str, ...], tolerance: float) -> None:
    from kvboost.api.audit import MAX_DIVERGENCE

    rows = [_row(replay) for replay in result.replays]
    if result.quantized:
        rows.append({"setting": "quantized, no reuse", **_loss_cells(result.quantized)})
    print_table(f"model {model}, prompts {len(locations)}", rows)
    out.print(
        f"A setting passes with at most {tolerance:.0%} of outputs changed, and a reply KL of at "
        f"most {MAX_DIVERGENCE}."
    )
    if worst := result.audited.worst():
        table = Table("prompt", "full prefill", "with reuse", title="Worst cases", show_lines=True)
        for item in worst:
            cells = (
                f"{locations[item.prompt]}\nKL {item.reply_divergence:.3f}",
                *(x if x.strip() else "(empty)" for x in (item.full_text, item.reused_text)),
            )
            table.add_row(*(Text(printable(cell), overflow="fold") for cell in cells))
        out.print(table)
    if result.audited.recompute_strategy and not result.audited.approximate:
        out.print("No prompt used moved text, so its effect on quality was not measured.")
    out.print(f"{'Passed' if result.passed else 'Flagged'}: {_setting(result.audited)}")
    out.print(f"Recommended: {_setting(result.recommended)}")
