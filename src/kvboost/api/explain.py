"""Reports what a prompt would reuse, and why its exact prefix ends where it does."""

from dataclasses import replace
from typing import Any

import numpy as np

from kvboost.arrays import Ints, common_prefix
from kvboost.cache.index import Match
from kvboost.cache.manager import KVCacheManager
from kvboost.engine.client import EngineClient
from kvboost.engine.outputs import OutputState
from kvboost.engine.sequence import Sequence
from kvboost.reports import Explanation, Fork
from kvboost.results import Span, TokenKind
from kvboost.reuse import find_prefix
from kvboost.sampling.detokenizer import Detokenizer

SHOWN = 12  # tokens on each side of a fork


def explain(client: EngineClient, dry_run: Sequence) -> Explanation:
    """Build the explanation from a dry run that has finished."""
    tokenizer, lookup, output = client.inputs.tokenizer, dry_run.lookup, dry_run.output
    fork, matches = None, []
    if dry_run.reads_cache:
        with client.between_steps() as core:
            fork = _fork(core.cache, dry_run, tokenizer)
            matches = core.cache.moved_matches(lookup, len(find_prefix(core.cache, lookup)))
    moved = output.count(TokenKind.MOVED) - output.num_repairs_not_chosen
    cached = output.count(TokenKind.EXACT) + moved
    return Explanation(
        prompt_tokens=len(lookup.tokens),
        cached_tokens=cached,
        kv_reuse_ratio=cached / len(lookup.tokens),
        moved_tokens=moved,
        repaired_tokens=output.count(TokenKind.REPAIRED) + output.num_repairs_not_chosen,
        exact=output.is_exact,
        fork=fork,
        repairs_located=not output.num_repairs_not_chosen,
        spans=output.spans,
        texts=_span_texts(tokenizer, lookup.tokens, output.spans),
        declined_tokens=sum(_count_in(match, output, TokenKind.NEW) for match in matches),
        reason=output.miss_reason,
    )


def _span_texts(tokenizer: Any, prompt: Ints, spans: tuple[Span, ...]) -> tuple[str, ...]:
    """Decode each span. A character that is split between two spans goes to the second."""
    text = Detokenizer(tokenizer, [], (), keep_special=True)
    texts = ["".join(map(text.add, prompt[span.start : span.end].tolist())) for span in spans]
    return (*texts[:-1], texts[-1] + text.finish())


def _fork(cache: KVCacheManager, dry_run: Sequence, tokenizer: Any) -> Fork | None:
    """Describe where the prompt diverges from the closest cached text."""

    def decode(tokens: Ints) -> str:
        return str(tokenizer.decode(tokens.tolist()))

    prompt, output, index = dry_run.tokens, dry_run.output, cache.index
    prefix = cache.exact_prefix(lookup := replace(dry_run.lookup, allows_moved=True))
    at = len(prefix)
    if at == len(prompt):
        return None
    before = decode(prompt[max(0, at - SHOWN) : at])
    for match in cache.moved_matches(lookup, at)[:1]:
        cached = index.text_around(match.chunk_ranges[-1][0])
        if cached is not None and _rejoins(prompt, cached, at, match):
            ours, theirs = prompt[at : match.start], cached[at : match.origin]
            fork = Fork(at, before, decode(ours), decode(theirs))
            if np.isin(ours, tokenizer.all_special_ids).any():
                return fork  # a chat template cannot be reordered
            gained, reused = match.end - match.start, _count_in(match, output, TokenKind.MOVED)
            unlocated = (
                output.num_repairs_not_chosen * reused // max(1, output.count(TokenKind.MOVED))
            )
            saved = gained - reused + unlocated
            return replace(fork, exact_if_moved_to_end=gained, rows_saved_if_moved_to_end=saved)
    cached = index.text_around(prefix.chunks[-1]) if at else None
    if cached is None:
        return None
    return Fork(at, before, decode(prompt[at : at + SHOWN]), decode(cached[at : at + SHOWN]))


def _count_in(match: Match, output: OutputState, kind: TokenKind) -> int:
    """Count the tokens of a match that ended up as `kind`."""
    spans = (span for span in output.spans if span.kind is kind)
    return sum(max(0, min(span.end, match.end) - max(span.start, match.start)) for span in spans)


def _rejoins(prompt: Ints, cached: Ints, at: int, match: Match) -> bool:
    """Return whether the two texts differ from `at` on for under half of what they then share."""
    apart = match.start - at, match.origin - at
    return (
        common_prefix(prompt, cached) == at
        and min(apart) >= 0
        and 2 * max(apart) < len(match.slots)
    )
