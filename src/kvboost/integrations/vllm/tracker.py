"""The scheduler's side of the connector, which follows each request through its prefills.

The index is in the worker. So a waiting request is first offered to the worker, and vLLM passes it
over until the worker has said how many of its tokens it can supply.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from kvboost.integrations.vllm.messages import Chunk, Commands, Offer, Prompt, Replies
from kvboost.options import GenerationMode


@dataclass
class _Prefill:
    ticket: int
    length: int
    offer: Offer | None = None
    is_admitted: bool = False
    is_loaded: bool = False
    is_done: bool = False  # the worker holds nothing for it


class RequestTracker:
    def __init__(self) -> None:
        self._tickets = count()
        self._prefills: dict[str, list[_Prefill]] = {}  # by request id; the last is the current one
        self._by_ticket: dict[int, _Prefill] = {}
        self._commands = Commands()
        self._counts: Counter[str] = Counter()

    def offered_tokens(self, request_id: str, prompt_of: Callable[[], Prompt]) -> int | None:
        """Return how many tokens of a waiting request the worker holds, or None until it says."""
        prefills = self._prefills.setdefault(request_id, [])
        if not prefills or prefills[-1].is_admitted:  # it is new, or it was preempted
            prompt = prompt_of()
            if prefills:
                self._release(prefills[-1])
                if prompt.mode is GenerationMode.CHUNK_KV_REUSE and _is_exact(prefills):
                    prompt = replace(prompt, mode=GenerationMode.PREFIX_CACHE)  # so it stays exact
            prefills.append(prefill := _Prefill(next(self._tickets), len(prompt.tokens)))
            self._by_ticket[prefill.ticket], self._commands.prompts[prefill.ticket] = (
                prefill,
                prompt,
            )
        offer = prefills[-1].offer
        return None if offer is None else offer.num_tokens

    def admit(self, request_id: str, num_taken: int) -> None:
        """Record that vLLM has given a request blocks, and counts on `num_taken` offered tokens."""
        prefill = self._prefills[request_id][-1]
        prefill.is_admitted = True
        if not prefill.offer or num_taken != prefill.offer.num_tokens:
            if num_taken:
                raise ValueError(f"vLLM took {num_taken} tokens, but {prefill.offer} was offered")
            prefill.offer = Offer()
            self._release(prefill)

    def is_prefilling(self, request_id: str) -> bool:
        return request_id in self._prefills and not self._prefills[request_id][-1].is_done

    def schedule(self, request_id: str, start: int, num_rows: int, blocks: list[int]) -> None:
        """Record the rows that vLLM computes in this step, for a request that `is_prefilling`."""
        prefill = self._prefills[request_id][-1]
        end = min(start + num_rows, prefill.length)
        self._commands.chunks[prefill.ticket] = Chunk(start, end, blocks, not prefill.is_loaded)
        prefill.is_loaded, prefill.is_done = True, end == prefill.length

    def finish(self, request_id: str) -> dict[str, Any] | None:
        """Forget a request, and return what its caller is told, unless it was never admitted."""
        prefills = self._prefills.pop(request_id, [])
        for prefill in prefills:
            self._release(prefill)
            del self._by_ticket[prefill.ticket]
        if not prefills or not prefills[0].is_admitted or not (offer := prefills[0].offer):
            return None
        reused = offer.exact_tokens, offer.moved_tokens, offer.repaired_tokens
        tokens = dict(zip(("exact", "moved", "repaired"), reused, strict=True))
        tokens["new"], is_exact = prefills[0].length - sum(reused), _is_exact(prefills)
        counts = {f"{kind}_tokens": number for kind, number in tokens.items()}
        self._counts.update(counts | {"exact_requests" if is_exact else "approximate_requests": 1})
        return {
            "exact": is_exact,
            **counts,
            "miss_reason": offer.miss_reason and str(offer.miss_reason),
        }

    def reset(self) -> None:
        self._commands.resets = True

    def take_commands(self) -> Commands:
        commands, self._commands = self._commands, Commands()
        return commands

    def receive(self, replies: Replies) -> None:
        for ticket, offer in replies.offers.items():
            if prefill := self._by_ticket.get(ticket):
                prefill.offer = offer
        for ticket in replies.failed_loads:  # vLLM computes those prompts from their start
            self._counts["failed_loads"] += 1
            if prefill := self._by_ticket.get(ticket):
                prefill.offer, prefill.is_done = Offer(), True

    def take_counts(self) -> dict[str, int]:
        """Return the counts of the requests that have finished since the last call."""
        counts, self._counts = self._counts, Counter()
        return dict(counts)

    def _release(self, prefill: _Prefill) -> None:
        if not prefill.is_done:
            prefill.is_done = True
            self._commands.released.append(prefill.ticket)


def _is_exact(prefills: list[_Prefill]) -> bool:
    return all(each.offer.is_exact for each in prefills if each.is_admitted and each.offer)
