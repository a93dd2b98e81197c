"""Says what a prompt would reuse, and why its exact prefix ends where it does."""

from dataclasses import replace
from typing import Any

import numpy as np

from kvboost.arrays import Ints, common_prefix
from kvboost.cache.index import Index, Match
from kvboost.engine.client import EngineClient
from kvboost.engine.request import Request
from kvboost.reports import Explanation, Fork
from kvboost.results import Span, TokenKind
from kvboost.sampling.detokenizer import Detokenizer

SHOWN = 12  # tokens on each side of a fork


def explain(client: EngineClient, request: Request) -> Explanation:
    """`request` is dry, and the loop has taken it as far as the choice of repairs."""
    tokenizer = client.inputs.tokenizer
    with client.alone() as loop:
        cache = loop.cache
        fork = _fork(cache.index, request, tokenizer) if request.uses_cache else None
        matches = cache.matches(request, cache.prefix(request))
    moved = request.count(TokenKind.MOVED) - request.unlocated_repairs
    cached = request.count(TokenKind.EXACT) + moved
    return Explanation(
        prompt_tokens=len(request.prompt),
        cached_tokens=cached,
        kv_reuse_ratio=cached / len(request.prompt),
        moved_tokens=moved,
        repaired_tokens=request.count(TokenKind.REPAIRED) + request.unlocated_repairs,
        exact=request.is_exact,
        fork=fork,
        repairs_located=not request.unlocated_repairs,
        spans=request.spans,
        texts=_texts(tokenizer, request.prompt, request.spans),
        declined_tokens=sum(_within(match, request, TokenKind.NEW) for match in matches),
    )


def _texts(tokenizer: Any, prompt: Ints, spans: tuple[Span, ...]) -> tuple[str, ...]:
    """A character that two spans share goes to the second."""
    text = Detokenizer(tokenizer, [], (), keep_special=True)
    texts = ["".join(map(text.add, prompt[span.start : span.end].tolist())) for span in spans]
    return (*texts[:-1], texts[-1] + text.finish())


def _fork(index: Index, request: Request, tokenizer: Any) -> Fork | None:
    def decode(tokens: Ints) -> str:
        return str(tokenizer.decode(tokens.tolist()))

    prompt = request.prompt
    prefix = index.exact_prefix(request.namespace, prompt)
    at = len(prefix)
    if at == len(prompt):
        return None
    before = decode(prompt[max(0, at - SHOWN) : at])
    for match in index.moved(request.namespace, prompt, at)[:1]:
        cached = index.text_around(match.pieces[-1][0])
        if cached is not None and _rejoins(prompt, cached, at, match):
            ours, theirs = prompt[at : match.start], cached[at : match.origin]
            fork = Fork(at, before, decode(ours), decode(theirs))
            if np.isin(ours, tokenizer.all_special_ids).any():  # a chat template's, which stay put
                return fork
            gained, reused = match.end - match.start, _within(match, request, TokenKind.MOVED)
            unlocated = request.unlocated_repairs * reused // max(1, request.count(TokenKind.MOVED))
            saved = gained - reused + unlocated
            return replace(fork, exact_if_moved_to_end=gained, rows_saved_if_moved_to_end=saved)
    cached = index.text_around(prefix.chunks[-1]) if at else None
    if cached is None:
        return None
    return Fork(at, before, decode(prompt[at : at + SHOWN]), decode(cached[at : at + SHOWN]))


def _within(match: Match, request: Request, kind: TokenKind) -> int:
    """How many of a match's tokens are of that kind."""
    own = (span for span in request.spans if span.kind is kind)
    return sum(max(0, min(span.end, match.end) - max(span.start, match.start)) for span in own)


def _rejoins(prompt: Ints, cached: Ints, at: int, match: Match) -> bool:
    """Whether the two part at `at` for less text than they then share."""
    apart = match.start - at, match.origin - at
    return (
        common_prefix(prompt, cached) == at
        and min(apart) >= 0
        and 2 * max(apart) < len(match.slots)
    )
