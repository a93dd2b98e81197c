"""The workloads of the speed benchmark."""

import random
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np

from kvboost.arrays import common_prefix
from kvboost.bench import prose

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

NAMES = ("cold", "document", "header", "rag", "chat", "short", "system", "decode", "batch")

HEADER = "Today is Monday. Answer from the passages below."
NEW_HEADER = "Request 7f3a, 14:02 on Tuesday the 9th. Answer from the passages below."
QUESTION, NEW_QUESTION = "What is this text about, in short?", "Which statements does it describe?"


@dataclass(frozen=True)
class Workload:
    """A batch of `prompts` that is timed on a cache that holds `seen` and nothing else."""

    name: str
    seen: tuple[str, ...]
    prompts: tuple[str, ...]
    timed: Literal["first token", "decoding", "all tokens"] = "first token"
    new_tokens: int = 1

    def best_prefix(self, tokenizer: "PreTrainedTokenizerBase") -> tuple[int, str]:
        """Return the longest prefix hit that all prompts share: its length and its `seen` text."""
        prompts = [np.array(tokenizer.encode(prompt)[:-1]) for prompt in self.prompts]

        def shared(text: str) -> int:
            seen = np.array(tokenizer.encode(text))
            return min(common_prefix(seen, prompt) for prompt in prompts)

        return max(((shared(text), text) for text in self.seen), default=(0, ""))

    def tokens_to_cache(self, tokenizer: "PreTrainedTokenizerBase") -> tuple[int, list[int]]:
        """Return the length of the best prefix hit, and what a peer must prefill to have it.

        That is the whole `seen` text, unless most of it would be of no use.
        """
        shared, text = self.best_prefix(tokenizer)
        seen = tokenizer.encode(text)
        return shared, seen if 2 * shared > len(seen) else seen[:shared]

    def longest(self, tokenizer: "PreTrainedTokenizerBase") -> int:
        """Return the tokens of the longest sequence, with its output."""
        return max(len(tokenizer.encode(x)) for x in self.seen + self.prompts) + self.new_tokens


def workloads(
    tokenizer: "PreTrainedTokenizerBase", per_prompt: int, output_tokens: int = 64
) -> list[Workload]:
    """Return the workloads in `NAMES`.

    The document has `per_prompt` passages, and no output is longer than `output_tokens`.
    """
    passages = prose.passages(tokenizer, max(2 * per_prompt, 8))
    document, others = passages[:per_prompt], passages[per_prompt : 2 * per_prompt]
    retrieved = random.Random(0).sample(document + others, per_prompt)

    first, again = ask(document), ask(document, NEW_QUESTION)
    system = [passages[0], _words(passages[1], 36)]
    questions = tuple(ask(document, f"{n}. Name one rule it gives.") for n in range(1, 9))
    turns = [
        f"User: Explain part {n + 1} of the manual, please.\nAssistant: {_words(text, 132)}\n"
        for n, text in enumerate(passages[: min(7, per_prompt)])
    ]
    history = f"{HEADER}\n{''.join(turns)}"
    last_turn = "User: Thank you. Which of those parts should a beginner read first, and why?\n"
    return [
        Workload("cold", (), (first,)),
        Workload("document", (first,), (again,)),
        Workload("header", (first,), (ask(document, header=NEW_HEADER),)),
        Workload("rag", (first, ask(others)), (ask(retrieved, NEW_QUESTION),)),
        Workload("chat", (history,), (f"{history}{last_turn}Assistant:",)),
        Workload("short", (), (_words(passages[0], 24),)),
        Workload("system", (ask(system),), (ask(system, NEW_QUESTION),)),
        Workload("decode", (first,), (again,), "decoding", min(32, output_tokens)),
        Workload("batch", (first,), questions, "all tokens", min(64, output_tokens)),
    ]


def of_length(tokenizer: "PreTrainedTokenizerBase", tokens: int) -> list[Workload]:
    """Return the `cold`, `document` and `header` workloads at about `tokens` prompt tokens."""
    text = "\n\n".join(prose.passages(tokenizer, tokens // prose.PASSAGE_TOKENS + 1))
    document_tokens = max(1, tokens - len(tokenizer.encode(ask([""]))))
    ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    document = [str(tokenizer.decode(ids[:document_tokens]))]
    first = ask(document)
    return [
        Workload("cold", (), (first,)),
        Workload("document", (first,), (ask(document, NEW_QUESTION),)),
        Workload("header", (first,), (ask(document, header=NEW_HEADER),)),
    ]


def ask(texts: list[str], question: str = QUESTION, header: str = HEADER) -> str:
    """Build a prompt from a header, passages and a question."""
    return "\n\n".join([header, *texts, f"{question}\nAnswer:"])


def _words(text: str, count: int) -> str:
    return " ".join(text.split()[:count])
