"""The running sequences: the slots that they take and leave, and how they end."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from kvboost.arrays import Ints
from kvboost.cache.index import ComputedKV
from kvboost.cache.manager import KVCacheManager
from kvboost.cache.pool import Loss
from kvboost.engine import policy
from kvboost.engine.policy import Claim
from kvboost.engine.request import Request
from kvboost.engine.sequence import Sequence
from kvboost.engine.snapshots import Snapshotter
from kvboost.errors import BudgetError
from kvboost.results import TokenKind


class Running(list[Sequence]):
    """The oldest first."""

    def __init__(self, cache: KVCacheManager, snapshots: Snapshotter) -> None:
        self._cache, self.snapshots = cache, snapshots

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
        return policy.fits(claims, self._cache.pool.slots.total)

    def fill_the_pool(self) -> bool:
        """Whether the only one has no slot left to take, so that a pause would never end."""
        claims = Claim(self[0].slots, 1), Claim(self._cache.pinned_slots, 0)
        return len(self) == 1 and not policy.fits(claims, self._cache.pool.slots.total)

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

    def take(self, request: Request, count: int, *held: Ints) -> Ints:
        def in_use() -> list[Ints]:
            return [*self.in_use(), *held]

        if held and not request.dry:
            self._cache.relieve(count, in_use)
        return self._cache.take(count, in_use, Loss.INHERITED if request.quantized else Loss.NONE)

    @contextmanager
    def failing(self, sequences: Iterable[Sequence]) -> Iterator[None]:
        """A failure here ends these sequences alone. The block must leave the books untouched."""
        try:
            yield
        except (Exception, KeyboardInterrupt) as error:
            for sequence in sequences:
                self.retire(sequence, error)

    def store(self, request: Request, reading: ComputedKV) -> BudgetError | None:
        terms = request.terms
        if terms and len(reading.tokens) < len(request.prompt):  # its caller left
            terms = replace(terms, pin=False)
        keep = request.reply.generation if request.reply else None
        try:
            request.chunks_stored += (
                self._cache.store(reading, terms, keep) if request.stores else 0
            )
        except BudgetError as error:
            return error
        return None

    def finish(self, sequence: Sequence) -> None:
        self.snapshots.take(sequence, self.in_use)
        self.retire(sequence, self.store(sequence.request, sequence.reading()))

    def set_aside(self, sequence: Sequence) -> None:
        """As `finish`, but its request goes on."""
        self.snapshots.take(sequence, self.in_use)
        self.store(sequence.request, sequence.reading())
        self._cache.pool.slots.release(sequence.slots)
        self.remove(sequence)

    def retire(self, sequence: Sequence, error: BaseException | None = None) -> None:
        self._cache.pool.slots.release(sequence.slots)
        sequence.request.end(error)
        self.remove(sequence)

    def _alike(self, request: Request) -> Iterator[Sequence]:
        """Those whose KV `request` could share."""
        for sequence in self if request.reads_cache else ():
            other = sequence.request
            same = (other.namespace, other.offset) == (request.namespace, request.offset)
            if same and other.stores:
                yield sequence
