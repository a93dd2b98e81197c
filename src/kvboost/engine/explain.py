"""Says what a prompt would reuse, and why its exact prefix ends where it does."""

from collections.abc import Callable

from kvboost.arrays import Ints, common_prefix
from kvboost.engine.driver import Driver
from kvboost.engine.request import Request
from kvboost.index import Index, Match
from kvboost.reports import Explanation, Fork
from kvboost.results import Span, TokenKind
from kvboost.text import ReplyText

SHOWN = 12  # tokens on each side of a fork


def explain(driver: Driver, request: Request) -> Explanation:
    """`request` is dry, and the loop has taken it as far as the choice of repairs."""

    def decode(tokens: Ints) -> str:
        return str(driver.intake.tokenizer.decode(tokens.tolist()))

    with driver.alone() as loop:
        fork = _fork(loop.cache.index, request, decode) if request.uses_cache else None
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
        texts=_texts(driver, request.prompt, request.spans),
    )


def _texts(driver: Driver, prompt: Ints, spans: tuple[Span, ...]) -> tuple[str, ...]:
    """A character that two spans share goes to the second."""
    text = ReplyText(driver.intake.tokenizer, [], (), keep_special=True)
    texts = ["".join(map(text.add, prompt[span.start : span.end].tolist())) for span in spans]
    return (*texts[:-1], texts[-1] + text.finish())


def _fork(index: Index, request: Request, decode: Callable[[Ints], str]) -> Fork | None:
    prompt = request.prompt
    prefix = index.exact_prefix(request.namespace, prompt)
    at = len(prefix)
    if at == len(prompt):
        return None
    before = decode(prompt[max(0, at - SHOWN) : at])
    for match in index.moved(request.namespace, prompt, at)[:1]:
        cached = index.text_around(match.pieces[-1][0])
        if cached is not None and _rejoins(prompt, cached, at, match):
            gained = match.end - match.start
            reused = sum(
                max(0, min(span.end, match.end) - max(span.start, match.start))
                for span in request.spans
                if span.kind is TokenKind.MOVED
            )
            differing = decode(prompt[at : match.start]), decode(cached[at : match.origin])
            unlocated = request.unlocated_repairs * reused // max(1, request.count(TokenKind.MOVED))
            return Fork(at, before, *differing, gained, gained - reused + unlocated)
    cached = index.text_around(prefix.chunks[-1]) if at else None
    if cached is None:
        return None
    return Fork(at, before, decode(prompt[at : at + SHOWN]), decode(cached[at : at + SHOWN]))


def _rejoins(prompt: Ints, cached: Ints, at: int, match: Match) -> bool:
    """Whether the two part at `at` for less text than they then share."""
    apart = match.start - at, match.origin - at
    return (
        common_prefix(prompt, cached) == at
        and min(apart) >= 0
        and 2 * max(apart) < len(match.slots)
    )
