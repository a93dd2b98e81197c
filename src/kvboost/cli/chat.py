"""`kvboost chat`: an interactive chat in the terminal."""

import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.text import Text

from kvboost.cli.engines import healing_by_default, load_engine
from kvboost.cli.flags import FlagValues, Model, with_flags
from kvboost.cli.kinds import bar, count_kinds
from kvboost.cli.terminal import duration, err, printable
from kvboost.errors import BudgetError, PromptError
from kvboost.options import DEFAULT_MODEL, Generation, Options
from kvboost.results import DeltaKind

if TYPE_CHECKING:
    from kvboost.api import Stream

MAX_NEW_TOKENS = 512


@with_flags(generation=Generation, options=Options)
def chat(
    generation: FlagValues,
    options: FlagValues,
    model: Model = DEFAULT_MODEL,
    system: Annotated[str | None, typer.Option(help="System prompt for the conversation.")] = None,
) -> None:
    """Chat with a model in the terminal.

    Each line is one turn. Responses have up to 512 tokens unless --max-new-tokens is given. /new
    clears the conversation, Ctrl-C interrupts a response, and /quit or Ctrl-D exits. --adapter
    takes a folder or a Hugging Face Hub id.
    """
    Generation.named(generation := {"max_new_tokens": MAX_NEW_TOKENS} | generation)
    initial_messages = [{"role": "system", "content": system}] if system else []
    messages = initial_messages
    with load_engine(model, healing_by_default(options), generation.get("adapter")) as engine:
        while (line := _next_line()) not in (None, "/quit"):
            if line == "/new":
                messages = initial_messages
            elif line:
                prompt = [*messages, {"role": "user", "content": line}]
                try:
                    response = _print_stream(engine.stream(prompt, **generation))
                except (PromptError, BudgetError) as error:
                    err.print(f"Error: {printable(str(error))}. /new starts over.")
                else:
                    messages = [*prompt, response]


def _next_line() -> str | None:
    """Read the user's next line, or return None on Ctrl-C or end of input."""
    if sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  (it gives `input` editing and history)
    try:
        return input("> " if sys.stdin.isatty() else "").strip()
    except (EOFError, KeyboardInterrupt):
        return None
    except UnicodeDecodeError:
        raise PromptError(f"standard input is not {sys.stdin.encoding}") from None


def _print_stream(stream: "Stream") -> dict[str, Any]:
    """Print a response as it streams, then its reuse and timing. Return it as a message.

    Reasoning goes to standard error.
    """
    text, was_thinking = "", False
    try:
        for part in stream.parts():
            if part.kind is DeltaKind.REASONING:
                err.print(Text(printable(part.text), "dim"), end="", soft_wrap=True)
            else:
                if was_thinking:
                    err.print()
                text += part.text
                print(
                    printable(part.text) if sys.stdout.isatty() else part.text, end="", flush=True
                )
            was_thinking = part.kind is DeltaKind.REASONING
    except KeyboardInterrupt:
        print()
        return {"role": "assistant", "content": text}
    print(flush=True)
    result = stream.result
    timing = f"TTFT {duration(result.ttft_ms)}, {result.tokens_per_sec:.0f} tokens/s"
    err.print(bar(count_kinds(result.spans), err.width)[1], f"  {timing}", style="dim")
    return result.message
