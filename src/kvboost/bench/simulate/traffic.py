"""The traffic to replay, from a recorded trace or a synthetic generator."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from random import Random
from typing import Any

import numpy as np

from kvboost.arrays import MIXER, Ints
from kvboost.errors import PromptError
from kvboost.text.prompt_files import records

KINDS = ("uniform", "zipf", "bursty")
MAX_REQUEST_TOKENS = 1 << 22  # in one request
PASSAGES, PER_PROMPT, BURST, TOPIC = 2000, 5, 50, 20

Piece = tuple[int, int]  # a text's id, and its length in tokens


@dataclass(frozen=True)
class TracedRequest:
    """One request to replay. Its prompt is either token ids or the pieces of a trace."""

    prompt: Sequence[Piece] | Ints
    output_tokens: int

    def __len__(self) -> int:
        return (
            len(self.prompt)
            if isinstance(self.prompt, np.ndarray)
            else sum(n for _, n in self.prompt)
        )

    def tokens(self) -> Ints:
        if isinstance(self.prompt, np.ndarray):
            return self.prompt
        return np.concatenate([synthetic_tokens(*piece) for piece in self.prompt])


def synthetic_tokens(number: int, length: int) -> Ints:
    """Return pseudo-random tokens that stand for the text with the id `number`.

    The tokens of different texts agree only by rare chance.
    """
    x = np.arange(length, dtype=np.uint64) + np.uint64(number << 24)
    for _ in range(3):
        x = (x ^ x >> np.uint64(31)) * MIXER
    return (x >> np.uint64(33)).astype(np.int32)


def is_trace(text: str, name: str) -> bool:
    """Return whether `text` is a trace rather than a file of prompts."""
    if not text.lstrip().startswith(("{", "[")):  # such as CSV
        return False
    _, first = next(records(text, name), ("", None))
    return isinstance(first, dict) and "pieces" in first


def parse_trace(text: str, name: str) -> list[TracedRequest]:
    """Parse records of `{"pieces": [[id, tokens], ...], "output_tokens": n}`, in file order."""
    numbers: dict[float | str, int] = {}
    trace = []
    for place, record in records(text, name):
        pieces = record.get("pieces") if isinstance(record, dict) else None
        if not isinstance(pieces, list) or not all(map(_is_piece, pieces)):
            raise PromptError(f'{place}: "pieces" must be a list of [id, whole number of tokens]')
        if not _is_count(output_tokens := record.get("output_tokens", 0)):
            raise PromptError(f'{place}: "output_tokens" must be a whole number of at least 0')
        traced = TracedRequest(
            [(numbers.setdefault(id, len(numbers)), int(n)) for id, n in pieces], int(output_tokens)
        )
        if not 0 < sum(n for _, n in pieces) <= MAX_REQUEST_TOKENS - output_tokens:
            raise PromptError(
                f"{place}: a request must have from 1 to {MAX_REQUEST_TOKENS:,} tokens"
            )
        trace.append(traced)
    return trace


def synthetic(kind: str, requests: int, output_tokens: int) -> Iterator[TracedRequest]:
    """Yield requests with a 200-token system prompt, passages of 200 and a new question of 20.

    Five passages are drawn for each request: uniformly, by Zipf's law, or mostly from a topic that
    changes every 50 requests.
    """
    rng, passages = Random(0), range(1, PASSAGES + 1)
    weights = list(accumulate(1 / rank if kind == "zipf" else 1 for rank in passages))
    for number in range(requests):
        chosen = rng.choices(passages, cum_weights=weights, k=PER_PROMPT)
        if kind == "bursty" and rng.random() < 0.8:
            chosen = rng.sample(Random(number // BURST).sample(passages, TOPIC), PER_PROMPT)
        pieces = [(passage, 200) for passage in (0, *dict.fromkeys(chosen))]
        yield TracedRequest([*pieces, (PASSAGES + 1 + number, 20)], output_tokens)


def _is_count(value: Any) -> bool:
    return type(value) in (int, float) and value >= 0 and value % 1 == 0  # data frames export 512.0


def _is_piece(value: Any) -> bool:
    is_pair = isinstance(value, list) and len(value) == 2
    return is_pair and type(value[0]) in (int, float, str) and _is_count(value[1])
