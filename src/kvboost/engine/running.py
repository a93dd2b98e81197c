"""The running sequences, and the room that they leave."""

from collections.abc import Iterator

from kvboost import schedule
from kvboost.arrays import Ints
from kvboost.engine.cache import Cache
from kvboost.engine.request import Request
from kvboost.engine.sequence import Sequence
from kvboost.errors import BudgetError
from kvboost.results import TokenKind
from kvboost.schedule import Claim


class Running(list[Sequence]):
    """The oldest first."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache

    def wanted(self) -> list[int]:
        return [sequence.wanted for sequence in self]

    def in_use(self) -> list[Ints]:
        return [sequence.slots for sequence in self]

    def leave_a_slot(self) -> bool:
        """Evicts to find out."""
        self._cache.make_room(1, self.in_use)
        return self._cache.pool.slots.free > 0

    def leave_room(self, request: Request, held: Ints, in_place: int) -> bool:
        slots = request.claimed_slots if self else request.least_slots
        claims = [sequence.claim() for sequence in self]
        claims += Claim(held, slots - in_place), Claim(self._cache.pinned_slots, 0)
        return schedule.fits(claims, self._cache.pool.slots.total)

    def fill_the_pool(self) -> bool:
        """Whether the only one has no slot left to take, so that a pause would never end."""
        claims = Claim(self[0].slots, 1), Claim(self._cache.pinned_slots, 0)
        return len(self) == 1 and not schedule.fits(claims, self._cache.pool.slots.total)

    def crowded_out(self, request: Request) -> BudgetError:
        """For one that has no room even alone."""
        pinned, total = len(self._cache.pinned_slots), self._cache.pool.slots.total
        return BudgetError(
            f"the prompt and its reply may take {request.least_slots:,} tokens of KV, but "
            f"{pinned:,} of the cache's {total:,} are pinned; pin less, or raise max_cache_bytes"
        )

    def texts_for(self, request: Request) -> Iterator[Ints]:
        return (sequence.tokens for sequence in self._alike(request))

    def being_read_for(self, request: Request) -> Iterator[tuple[Ints, Ints]]:
        """Prompts that `request` will find in the cache once they are read."""
        for sequence in self._alike(request):
            if not sequence.prompt_is_read:
                yield sequence.request.prompt, sequence.labels.of(TokenKind.NEW)

    def _alike(self, request: Request) -> Iterator[Sequence]:
        """Those whose KV `request` could share."""
        for sequence in self if request.reads_cache else ():
            other = sequence.request
            same = (other.namespace, other.offset) == (request.namespace, request.offset)
            if same and other.stores:
                yield sequence
