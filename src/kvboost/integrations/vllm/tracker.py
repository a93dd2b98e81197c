"""The scheduler's side of the connector, which follows each request through its prefills.

The index is in the worker. So a waiting request's prompt is first sent there, and vLLM passes the
request over until the worker has answered with an offer.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from kvboost.integrations.vllm.messages import Capture, Commands, Load, Offer, Prompt, Replies
from kvboost.options import GenerationMode

# Of prompts that the worker has and vLLM has not admitted. Each holds room in the pool, so a long
# queue would otherwise evict the whole cache. A preempted request is sent regardless.
MAX_WAITING_TOKENS = 32_768


@dataclass
class _Prefill:
    ticket: int
    length: int
    offer: Offer | None = None
    is_admitted: bool = False
    takes_commands: bool = True  # False once the worker has been sent its last rows or its release
    load_failed: bool = False


class RequestTracker:
    def __init__(self) -> None:
        self._tickets = count()
        self._prefills: dict[str, list[_Prefill]] = {}  # by request id; the last is the current one
        self._waiting: dict[int, _Prefill] = {}  # by ticket: those that vLLM has not admitted
        self._commands = Commands()
        self._counts: Counter[str] = Counter()

    def offered_tokens(self, request_id: str, prompt_of: Callable[[], Prompt]) -> int | None:
        """Return how many tokens of a waiting request the worker holds, or None until it says."""
        prefills = self._prefills.setdefault(request_id, [])
        if prefills and prefills[-1].ticket in self._waiting:
            offer = prefills[-1].offer
            return None if offer is None else offer.num_tokens
        if prefills:  # it was preempted, or its load failed
            self._release(prefills[-1])
        if any(each.load_failed for each in prefills):
            # vLLM still reserves blocks for it, so if it waited, others might wait for ever.
            self._add(prefills, len(prompt_of().tokens), offer=Offer(), takes_commands=False)
            return 0
        if prefills or sum(each.length for each in self._waiting.values()) < MAX_WAITING_TOKENS:
            self._send(prompt_of(), prefills)
        return None

    def admit(self, request_id: str, num_taken: int, blocks: list[int]) -> None:
        """Record that vLLM has given a request blocks, for `num_taken` offered tokens.

        It does so again when the load is done, and for each later part of a streamed input.
        """
        prefills = self._prefills[request_id]
        if not prefills or not (prefill := self._waiting.pop(prefills[-1].ticket, None)):
            return
        prefill.is_admitted = True
        if num_taken:
            self._commands.loads[prefill.ticket] = Load(request_id, blocks)
        elif not prefill.offer or prefill.offer.num_tokens:  # ignored, as for prompt logprobs
            prefill.offer = Offer()
            self._release(prefill)

    def is_prefilling(self, request_id: str) -> bool:
        return any(x.is_admitted and x.takes_commands for x in self._prefills.get(request_id, ()))

    def schedule(self, request_id: str, start: int, num_rows: int, blocks: list[int]) -> None:
        """Record the rows that vLLM computes in this step, for a request that `is_prefilling`."""
        prefill = self._prefills[request_id][-1]
        end = min(start + num_rows, prefill.length)
        self._commands.captures[prefill.ticket] = Capture(start, end, blocks)
        prefill.takes_commands = end < prefill.length

    def stop_caching(self, request_id: str) -> None:
        """Cache none of the rows that vLLM computes for a request's prompt from this step on."""
        if self.is_prefilling(request_id):
            self._release(self._prefills[request_id][-1])

    def finish(self, request_id: str) -> dict[str, Any] | None:
        """Forget a request, and return what its caller is told, unless it was never admitted."""
        prefills = self._prefills.pop(request_id, [])
        for prefill in prefills:
            self._release(prefill)
        if not (used := _offers_used(prefills)):
            return None
        length, offer = used[0]
        reused = offer.exact_tokens, offer.moved_tokens, offer.repaired_tokens
        names = "exact_tokens", "moved_tokens", "repaired_tokens", "new_tokens"
        counts = dict(zip(names, (*reused, length - sum(reused)), strict=True))
        is_exact = all(each.is_exact for _, each in used)
        self._counts.update(counts | {"exact_requests" if is_exact else "approximate_requests": 1})
        reason = offer.miss_reason and str(offer.miss_reason)
        return {"request_id": request_id, "exact": is_exact, **counts, "miss_reason": reason}

    def reset(self) -> None:
        """Empty the cache, and withdraw the offers that were made from it."""
        for prefill in [*self._waiting.values()]:
            self._release(prefill)
        self._commands.empties_cache = True

    def take_commands(self) -> Commands:
        commands, self._commands = self._commands, Commands()
        return commands

    def receive(self, replies: Replies) -> None:
        for ticket, offer in replies.offers.items():
            if prefill := self._waiting.get(ticket):
                prefill.offer = offer
        for request_id in (name for name, succeeded in replies.loads.items() if not succeeded):
            self._counts["failed_loads"] += 1
            if prefills := self._prefills.get(request_id):
                prefills[-1].load_failed = True

    def take_counts(self) -> dict[str, int]:
        """Return the counts of the requests that have finished since the last call."""
        counts, self._counts = self._counts, Counter()
        return dict(counts)

    def _send(self, prompt: Prompt, prefills: list[_Prefill]) -> None:
        used = _offers_used(prefills)
        was_exact = used and all(offer.is_exact for _, offer in used)
        if was_exact and prompt.mode is GenerationMode.CHUNK_KV_REUSE:  # it must stay exact
            prompt = replace(prompt, mode=GenerationMode.PREFIX_CACHE)
        self._commands.prompts[self._add(prefills, len(prompt.tokens)).ticket] = prompt

    def _add(self, prefills: list[_Prefill], length: int, **fields: Any) -> _Prefill:
        prefills.append(prefill := _Prefill(next(self._tickets), length, **fields))
        self._waiting[prefill.ticket] = prefill
        return prefill

    def _release(self, prefill: _Prefill) -> None:
        self._waiting.pop(prefill.ticket, None)
        if prefill.takes_commands and not self._commands.prompts.pop(prefill.ticket, None):
            self._commands.released.append(prefill.ticket)
        prefill.takes_commands = False


def _offers_used(prefills: list[_Prefill]) -> list[tuple[int, Offer]]:
    """Return the length and the offer of each admitted prefill, unless its load failed."""
    return [
        (x.length, x.offer) for x in prefills if x.is_admitted and x.offer and not x.load_failed
    ]
