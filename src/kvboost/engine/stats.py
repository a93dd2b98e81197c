"""The counters behind the request statistics of `cache_stats()`."""

from collections import Counter
from typing import Any

from kvboost.engine.outputs import OutputState
from kvboost.results import TokenKind


class RequestStats:
    def __init__(self) -> None:
        self._tokens: Counter[TokenKind] = Counter()
        self._exact_hits = self._approximate_hits = self._misses = 0
        self.preemptions = self.draft_tokens = self.accepted_tokens = 0

    def record_prefill(self, output: OutputState) -> None:
        self._tokens.update({kind: output.count(kind) for kind in TokenKind})
        if not output.is_exact:
            self._approximate_hits += 1
        elif output.count(TokenKind.EXACT):
            self._exact_hits += 1
        else:
            self._misses += 1

    def as_dict(self) -> dict[str, Any]:
        hits = self._exact_hits + self._approximate_hits
        lookups = max(1, hits + self._misses)
        cached = self._tokens[TokenKind.EXACT] + self._tokens[TokenKind.MOVED]
        return {
            "cache_hits": self._exact_hits,
            "approximate_hits": self._approximate_hits,
            "cache_misses": self._misses,
            "hit_rate": hits / lookups,
            "exact_hit_rate": self._exact_hits / lookups,
            "token_hit_rate": cached / max(1, self._tokens.total()),
            **{f"{kind}_tokens": self._tokens[kind] for kind in TokenKind},
            "pauses": self.preemptions,
            "guessed_tokens": self.draft_tokens,
            "accepted_tokens": self.accepted_tokens,
        }
