"""Tasks that are read whole from a file: multi-hop questions, and an agent's trace."""

from collections.abc import Callable, Iterator, Sequence

from kvboost.bench.quality.cases import Case, PromptFormatter, f1
from kvboost.bench.quality.passage_qa import HEADER, OPENING, STOP
from kvboost.bench.quality.questions import MultiHopQuestion
from kvboost.chat.prompts import Prompt

TRACE_OUTPUT_TOKENS = 24


def multi_hop(
    questions: Sequence[MultiHopQuestion], format_prompt: PromptFormatter, are_passages: bool
) -> Iterator[Case]:
    """Yield cases that combine facts from several passages, each of which was warmed alone."""
    for number, item in enumerate(questions):
        prompt = format_prompt(HEADER, [*item.passages, f"Question: {item.question}"], OPENING)
        score = _best_f1(item.answers)
        corpus = f"hop {number} {are_passages}"
        yield Case(corpus, item.passages, prompt, score, stop=STOP, are_passages=are_passages)


def trace(prompts: Sequence[Prompt]) -> Iterator[Case]:
    """Yield the prompts in order. Each is scored against the reply from a full prefill."""
    for prompt in prompts:
        yield Case("trace", (), prompt, f1, TRACE_OUTPUT_TOKENS, stop=(), is_of_trace=True)


def _best_f1(expected: Sequence[str]) -> Callable[[str, str], float]:
    return lambda answer, _: max(f1(answer, each) for each in expected)
