"""A request: what a caller asked for. It never changes once it is built."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from itertools import count
from typing import TYPE_CHECKING

from kvboost.arrays import Ints
from kvboost.cache.index import SHARED, Namespace
from kvboost.cache.retention import Retention
from kvboost.cache.store.tiered import PRIVATE
from kvboost.chat.replies.spec import ReplySpec, Validator
from kvboost.options import Generation, GenerationMode, Options

if TYPE_CHECKING:
    from kvboost.model import Adapter
    from kvboost.sampling.grammar import Grammar

_ids = count()


class Task(Enum):
    GENERATE = auto()
    EXTERNALLY_SAMPLED = auto()  # the caller gets logits, and supplies each token
    PREFILL_ONLY = auto()  # puts the prompt's KV into the cache, as `warm` does
    EXTERNALLY_COMPUTED = auto()  # the caller prefills the rows after the last reused token
    TEACHER_FORCED = auto()  # the output is given, and the caller gets the logits along it
    DRY_RUN = auto()  # finds out what would be reused, and evicts only to load from a tier


@dataclass(frozen=True, eq=False)
class Request:
    prompt: Ints
    task: Task
    generation: Generation
    mode: GenerationMode  # `generation.mode`, or `prefix_cache` if the model cannot move text
    tenant: Namespace = b""  # from `cache_salt`, or `SHARED`
    owner: str = ""  # such as an API key's hash. Owners get equal shares of the engine
    max_tokens: int = 0  # of output: `max_new_tokens`, or fewer at the end of the context
    forced_tokens: tuple[int, ...] = ()  # the output of a teacher-forced request
    end_tokens: frozenset[int] = frozenset()
    grammar: "Grammar | None" = None
    reply: ReplySpec | None = None  # how to parse the output, if the prompt is a chat
    validators: Mapping[str, Validator] = field(default_factory=dict)  # of strict tools
    adapter: "Adapter | None" = None
    offset: int = 0  # the position of the prompt's first token
    retention: Retention | None = None
    repair_options: Options | None = None  # in place of the engine's
    original_prompt_length: int | None = None  # when healing; it decides the RoPE scaling
    expendable_from: int | None = None  # when healing; KV from this position on is evicted first
    is_user_request: bool = True  # others are left out of the stats, healing and live audits
    read_only: bool = False  # it may hit in the cache, but adds nothing to it
    may_truncate: bool = False  # if the pool is too small, end the output early instead of refusing
    background: bool = False  # it is aborted as soon as another request needs a prefill
    id: int = field(default_factory=_ids.__next__, init=False)
    arrival_time: float = field(default_factory=time.perf_counter, init=False)

    @property
    def uses_cache(self) -> bool:
        return self.mode is not GenerationMode.BASELINE

    @property
    def writes_cache(self) -> bool:
        return self.uses_cache and not self.read_only and self.task is not Task.DRY_RUN

    @property
    def pins(self) -> bool:
        return bool(self.retention and self.retention.pin)

    @property
    def max_slots(self) -> int:
        """The most KV slots that this request can need. The last output token needs none."""
        return len(self.prompt) + max(0, self.max_tokens - 1)

    @property
    def slots_to_admit(self) -> int:
        """The fewest KV slots with which this request can be admitted."""
        return len(self.prompt) if self.may_truncate else self.max_slots

    def as_background(self) -> "Request":
        """Return a background request for the same prompt, from exact KV."""
        mode = GenerationMode.PREFIX_CACHE
        return replace(self, mode=mode, is_user_request=False, may_truncate=False, background=True)

    def namespace(self, rope_length: int) -> Namespace:
        """Return the tenant's namespace, narrowed by the adapter and the RoPE scaling length."""
        scope = self._scope(rope_length)
        return self.tenant + scope if self._is_private_or_shared else scope + self.tenant

    def shared_namespace(self, rope_length: int) -> Namespace | None:
        """Return the namespace of shared text that this request may read besides its own."""
        return None if self._is_private_or_shared else SHARED + self._scope(rope_length)

    @property
    def _is_private_or_shared(self) -> bool:
        return self.tenant.startswith((PRIVATE, SHARED))

    def _scope(self, rope_length: int) -> bytes:
        # These bytes are hashed into stored keys, so they must never change.
        return adapter_prefix(self.adapter) + (b"reach:%d:" % rope_length if rope_length else b"")


def adapter_prefix(adapter: "Adapter | None") -> bytes:
    """Return the bytes that start every namespace with KV of this adapter."""
    return b"adapter:" + adapter.identity if adapter else b""
