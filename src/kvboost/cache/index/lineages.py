"""Finds the lineages of approximate KV that a prompt may continue."""

from collections import Counter

from kvboost.arrays import Ints
from kvboost.cache.index.chunks import Lineage, Namespace, PrefixHasher, root_key


class LineageIndex:
    """Lineages, keyed by the prompt of their repair."""

    def __init__(self) -> None:
        self._lineages: dict[bytes, Lineage] = {}
        self._lengths: Counter[int] = Counter()

    def add(self, lineage: Lineage) -> None:
        """Add a lineage, replacing that of an earlier repair of the same prompt."""
        self._lengths[lineage.prompt_length] += lineage.prompt_key not in self._lineages
        self._lineages[lineage.prompt_key] = lineage

    def remove(self, lineage: Lineage) -> None:
        if self._lineages.get(lineage.prompt_key) is lineage:
            del self._lineages[lineage.prompt_key]
            self._lengths -= Counter([lineage.prompt_length])

    def extended_by(self, namespace: Namespace, tokens: Ints) -> list[Lineage]:
        """Return the lineages whose whole prompt is a prefix of `tokens`, longest first."""
        keys = PrefixHasher(root_key(namespace), tokens)
        lengths = sorted(length for length in self._lengths if length <= len(tokens))
        found = [self._lineages.get(keys.key_at(length)) for length in lengths]
        return [lineage for lineage in reversed(found) if lineage]
