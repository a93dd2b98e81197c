"""What a request looks for in the cache."""

from dataclasses import dataclass, replace
from functools import cached_property

from kvboost.arrays import Ints
from kvboost.cache.index.chunks import Namespace


@dataclass(frozen=True, eq=False)
class Lookup:
    """Tokens to look for in the cache."""

    namespace: Namespace
    tokens: Ints
    max_prefix: int  # how many leading tokens may come from the cache
    allows_moved: bool
    offset: int = 0  # the position of the first token
    allows_trimmed: bool = True  # False if all of a prefix must be whole, and not just its end
    shared_namespace: Namespace | None = None  # which is read too, but never written

    @cached_property
    def shared(self) -> "Lookup | None":
        """The same lookup in the shared namespace alone."""
        if self.shared_namespace is None:
            return None
        return replace(self, namespace=self.shared_namespace, shared_namespace=None)

    @property
    def namespaces(self) -> list[Namespace]:
        return [each for each in (self.namespace, self.shared_namespace) if each is not None]
