"""`kvboost explain`: shows which tokens of a prompt the cache would supply."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from rich.text import Text

from kvboost.cli.corpus import Warm, read_corpus, tokenized
from kvboost.cli.engines import load_engine
from kvboost.cli.files import locate_errors, read_prompt, read_prompts
from kvboost.cli.flags import FlagValues, Json, Model, with_flags
from kvboost.cli.kinds import KIND_STYLES, bar, count_kinds
from kvboost.cli.terminal import out, print_json, printable, progress
from kvboost.errors import PromptError
from kvboost.options import DEFAULT_MODEL, Generation, Options
from kvboost.reports import Explanation, Fork
from kvboost.results import MissReason, TokenKind

MAX_QUOTE_CHARACTERS = 200
REASONS = {
    MissReason.NEVER_SEEN: "the rest of it has not been seen",
    MissReason.DIVERGED: "it diverges from the cached text",
    MissReason.EVICTED: "its text was evicted",
    MissReason.EXPIRED: "its text has expired",
    MissReason.OTHER_SETTING: "its text is cached, but not for this mode, adapter or RoPE scaling",
    MissReason.NOT_WORTH_MOVING: "its text is cached at another position, and not worth moving",
    MissReason.TIER_DOWN: "a tier that may have its text is down",
    MissReason.CACHE_OFF: "this mode does not use the cache",
}


@with_flags(options=Options)
def explain(
    options: FlagValues,
    prompt: Annotated[
        str | None,
        typer.Argument(
            help="Prompt to explain. Default: the last prompt in --prompts, or standard input."
        ),
    ] = None,
    file: Annotated[Path | None, typer.Option(help="Read the prompt from this file.")] = None,
    prompts: Annotated[
        Path | None,
        typer.Option(help="JSON Lines file of earlier prompts, which are run first, in order."),
    ] = None,
    warm: Warm = None,
    mode: Annotated[
        str, typer.Option(help="Cache mode: prefix_cache or chunk_kv_reuse.")
    ] = "chunk_kv_reuse",
    model: Model = DEFAULT_MODEL,
    as_json: Json = False,
) -> None:
    """Show which tokens of a prompt would be cache hits.

    The cache is first filled from --warm and --prompts. Each token is then shown as exact (a prefix
    hit), moved (cached KV reused at a new position), repaired (moved, then recomputed) or new,
    along with the point where the exact prefix ends.
    """
    Generation.named({"mode": mode})
    texts = read_corpus(warm)
    earlier = read_prompts(prompts) if prompts else []
    if not texts and not earlier:
        raise PromptError("the cache starts empty, so fill it with --prompts or --warm")
    use_last = earlier and prompt is None and not file
    location, target = earlier.pop() if use_last else ("the prompt", read_prompt(prompt, file))

    with load_engine(model, options) as engine, progress() as report:
        for tokens in tokenized(engine, texts):
            with locate_errors("--warm", report):
                engine.warm(tokens)
        for name, earlier_prompt in earlier:
            with locate_errors(name, report):
                engine.generate(earlier_prompt, 1, mode)
        with locate_errors(location, report):
            explanation = engine.explain(target, 1, mode)
    if as_json:
        print_json(asdict(explanation))
    else:
        _show(explanation)


def _show(explanation: Explanation) -> None:
    text = Text()
    for span, words in zip(explanation.spans, explanation.texts, strict=True):
        shown = printable(words) if out.color_system else f"[{span.kind}: {printable(words)}]"
        text.append(shown, KIND_STYLES[span.kind][1])
    out.print(text, soft_wrap=True)
    counts = count_kinds(explanation.spans)
    counts[TokenKind.MOVED] = explanation.moved_tokens
    counts[TokenKind.REPAIRED] = explanation.repaired_tokens
    out.print("", *bar(counts, out.width), sep="\n")
    label = "exact" if explanation.exact else "approximate"
    out.print(f"{explanation.kv_reuse_ratio:.0%} comes from the cache. The result is {label}.")
    if explanation.reason:
        out.print(f"It is not an exact hit because {REASONS[explanation.reason]}.")
    if declined := explanation.declined_tokens:
        out.print(
            f"{declined:,} more tokens are cached, but are prefilled again: moving them would "
            "save too little, or the pool has no room for it."
        )
    if not explanation.repairs_located:
        out.print("The pool is full, so only the repairs at seams are shown in the text.")
    if explanation.fork:
        _show_fork(explanation.fork)


def _show_fork(fork: Fork) -> None:
    where = f"at token {fork.position:,}, after {_quote(fork.before)}"
    out.print(f"\nThe exact prefix ends {where}" if fork.position else "\nNo prefix is exact.")
    out.print(f"  this prompt has: {_quote(fork.prompt_text)}")
    out.print(f"  the cache has:   {_quote(fork.cached_text)}")
    if fork.exact_if_moved_to_end:
        out.print(
            f"With that part at the end, {fork.exact_if_moved_to_end:,} more tokens would be "
            f"exact, and {fork.rows_saved_if_moved_to_end:,} fewer would be computed."
        )


def _quote(text: str) -> str:
    return (
        repr(text[:MAX_QUOTE_CHARACTERS]) + "..." * (len(text) > MAX_QUOTE_CHARACTERS)
        if text
        else "nothing there"
    )
