"""`kvboost demo`: shows exact and approximate KV reuse on a few sample prompts."""

from typing import TYPE_CHECKING, Any

from rich.padding import Padding
from rich.text import Text

from kvboost.cli.engines import load_engine, reject_persistent_tiers
from kvboost.cli.flags import SMALL_MODEL, FlagValues, Json, Model, with_flags
from kvboost.cli.generate import result_to_dict
from kvboost.cli.kinds import bar, count_kinds
from kvboost.cli.terminal import duration, out, print_json, printable
from kvboost.options import Options

if TYPE_CHECKING:
    from kvboost.bench.demo import DemoExample


@with_flags(options=Options)
def demo(options: FlagValues, model: Model = SMALL_MODEL, as_json: Json = False) -> None:
    """Show the speed-up from KV reuse on sample prompts.

    Questions about the Python manual are answered with and without the cache.
    """
    reject_persistent_tiers(options)
    with load_engine(model, options) as engine:
        from kvboost.bench.demo import run_demo

        if as_json:
            print_json([_to_dict(example) for example in run_demo(engine)])
            return
        out.print(f"{printable(model)} on {engine.device}, with {engine.kernels} kernels")
        for example in run_demo(engine):
            _show(example)


def _to_dict(example: "DemoExample") -> dict[str, Any]:
    results = {
        "cached": result_to_dict(example.cached),
        "uncached": result_to_dict(example.uncached),
    }
    for result in results.values():
        del result["first_token_logits"]
    return {"title": example.title, "question": example.question, **results}


def _show(example: "DemoExample") -> None:
    cached, uncached = example.cached, example.uncached
    label = "exact" if cached.exact else "approximate"
    lines = [Text(f"Q: {example.question}"), Text(f"A: {printable(cached.output_text.strip())}")]
    if cached.output_text == uncached.output_text:
        lines.append(Text(f"   ({label}; the same answer as with no cache)", "dim"))
    else:
        other = printable(uncached.output_text.strip())
        lines.append(Text(f"   ({label}; with no cache: {other})", "dim"))
    lines.append(
        Text.assemble(
            f"Time to first token: {duration(cached.ttft_ms)}, ",
            f"against {duration(uncached.ttft_ms)} with no cache: ",
            (f"{uncached.ttft_ms / cached.ttft_ms:.1f}x", "bold"),
        )
    )
    out.print(Text.assemble("\n", (example.title, "bold"), f" ({cached.prompt_tokens:,} tokens)"))
    for line in (*lines, *bar(count_kinds(cached.spans), out.width - 2)):
        out.print(Padding(line, (0, 0, 0, 2), expand=False))
