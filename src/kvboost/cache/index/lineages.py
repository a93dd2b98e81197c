"""Lineages by the prompts that guided their repair."""

from collections import Counter

from kvboost.arrays import Ints
from kvboost.cache.index.chunks import Keys, Lineage, Namespace, root_key


class LineageIndex:
    def __init__(self) -> None:
        self._lineages: dict[bytes, Lineage] = {}
        self._lengths: Counter[int] = Counter()

    def add(self, lineage: Lineage) -> None:
        """It takes the place of an earlier repair of the same prompt."""
        self._lengths[lineage.guide_length] += lineage.guide_key not in self._lineages
        self._lineages[lineage.guide_key] = lineage

    def remove(self, lineage: Lineage) -> None:
        if self._lineages.get(lineage.guide_key) is lineage:
            del self._lineages[lineage.guide_key]
            self._lengths -= Counter([lineage.guide_length])

    def extended_by(self, namespace: Namespace, tokens: Ints) -> list[Lineage]:
        """Those whose whole guide `tokens` begin with, the longest first."""
        keys = Keys(root_key(namespace), tokens)
        lengths = sorted(length for length in self._lengths if length <= len(tokens))
        found = [self._lineages.get(keys.through(length)) for length in lengths]
        return [lineage for lineage in reversed(found) if lineage]
