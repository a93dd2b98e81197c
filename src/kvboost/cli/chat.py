"""`kvboost chat`."""

import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from kvboost.cli.engines import load_engine
from kvboost.cli.flags import Given, Model, with_flags
from kvboost.cli.kinds import bar, count_kinds
from kvboost.cli.terminal import duration, err, printable
from kvboost.errors import BudgetError, PromptError
from kvboost.options import DEFAULT_MODEL, Generation, Options

if TYPE_CHECKING:
    from kvboost.api import Stream

REPLY_TOKENS = 512


@with_flags(generation=Generation, options=Options)
def chat(
    generation: Given,
    options: Given,
    model: Model = DEFAULT_MODEL,
    system: Annotated[str | None, typer.Option(help="The system prompt.")] = None,
) -> None:
    """Talk to a model, a line a turn, in replies of up to 512 tokens unless a flag says otherwise.

    /new forgets the conversation, Ctrl-C cuts a reply short, and /quit or Ctrl-D ends.
    """
    Generation.named(generation := {"max_new_tokens": REPLY_TOKENS} | generation)
    opening = [{"role": "system", "content": system}] if system else []
    messages = opening
    with load_engine(model, options, generation.get("adapter")) as engine:
        while (line := _next_line()) not in (None, "/quit"):
            if line == "/new":
                messages = opening
            elif line:
                asked = [*messages, {"role": "user", "content": line}]
                try:
                    reply = _shown(engine.stream(asked, **generation))
                except (PromptError, BudgetError) as error:
                    err.print(f"Error: {printable(str(error))}. /new starts over.")
                else:
                    messages = [*asked, {"role": "assistant", "content": reply}]


def _next_line() -> str | None:
    if sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  (it gives `input` editing and history)
    try:
        return input("> " if sys.stdin.isatty() else "").strip()
    except (EOFError, KeyboardInterrupt):
        return None
    except UnicodeDecodeError:
        raise PromptError(f"standard input is not {sys.stdin.encoding}") from None


def _shown(stream: "Stream") -> str:
    text = ""
    try:
        for piece in stream:
            text += piece
            print(printable(piece) if sys.stdout.isatty() else piece, end="", flush=True)
    except KeyboardInterrupt:
        print()
        return text
    print(flush=True)
    result = stream.result
    timing = f"first token in {duration(result.ttft_ms)}, {result.tokens_per_sec:.0f} tokens/s"
    err.print(bar(count_kinds(result.spans), err.width)[1], f"  {timing}", style="dim")
    return text
