"""How requests have fared."""

from collections import Counter
from typing import Any

from kvboost.engine.request import Request
from kvboost.results import TokenKind


class Tally(Counter[str]):
    def add(self, request: Request) -> None:
        tokens = {kind: request.count(kind) for kind in TokenKind}
        self.update({f"{kind}_tokens": count for kind, count in tokens.items()})
        if not request.is_exact:
            self["approximate_hits"] += 1
        else:
            self["cache_hits" if tokens[TokenKind.EXACT] else "cache_misses"] += 1

    def stats(self) -> dict[str, Any]:
        outcomes = {name: self[name] for name in ("cache_hits", "approximate_hits", "cache_misses")}
        lookups = max(1, sum(outcomes.values()))
        return {
            **outcomes,
            "hit_rate": (self["cache_hits"] + self["approximate_hits"]) / lookups,
            "exact_hit_rate": self["cache_hits"] / lookups,
            **{f"{kind}_tokens": self[f"{kind}_tokens"] for kind in TokenKind},
            "evictions": self["evictions"],
            **{name: self[name] for name in ("pauses", "guessed_tokens", "accepted_tokens")},
        }
