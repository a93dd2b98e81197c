"""Gives replies guessed tokens, which the same step checks as more rows.

A reply still chooses every token by itself, from that row's own logits. A guess only decides
whether the next row was worth computing. So greedy and sampled replies are both unchanged.
"""

import logging
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from kvboost.cache.manager import KVCacheManager
from kvboost.engine.request import Request
from kvboost.engine.sequence import Sequence
from kvboost.engine.speculation.costs import Odds, Outlook, PassCost
from kvboost.engine.speculation.ngram import LONGEST, look_up
from kvboost.sampling.fed import FedReply

MOST_GUESSES = 32  # for one reply in a step
RETRY_STEPS = 64  # after which a draft model that did not pay is tried again
SURE = 0.85  # a looked-up token of this chance needs no draft model

log = logging.getLogger("kvboost")


class Drafter(Protocol):
    seconds: float  # for a token

    def draft(
        self, limits: Mapping[Sequence, int], heard: Callable[[Sequence, int, float], bool]
    ) -> None:
        """Tells `heard` each token and its probability, for as long as that answers True."""

    def reset(self) -> None: ...


@dataclass
class Guesses:
    tokens: list[int] = field(default_factory=list)
    kinds: list[Hashable] = field(default_factory=list)
    chance: float = 1  # that all are right
    untried: tuple[int, Hashable] | None = None  # the next one, which costs nothing to judge

    def cut(self, count: int) -> None:
        if count < len(self.tokens):
            self.untried = self.tokens[count], self.kinds[count]
            del self.tokens[count:], self.kinds[count:]


class Speculator:
    def __init__(self, cache: KVCacheManager, looks_up: bool, drafter: Drafter | None) -> None:
        self._cache, self._looks_up, self.drafter = cache, looks_up, drafter
        self.is_on = looks_up or drafter is not None
        self.cost, self._odds, self._rested = PassCost(), Odds(), 0

    def guess(self, work: Mapping[Sequence, int], budget: int) -> dict[Sequence, Guesses]:
        """For the replies among `work`, within what it leaves of the step's rows."""
        if not self.is_on or not (line := self.cost.line()):
            return {}
        rows, replies = sum(work.values()), [each for each in work if each.prompt_is_read]
        outlook, spare = Outlook(len(replies), line[0] + rows * line[1], line[1]), budget - rows
        made, limits = {}, {}
        for sequence in replies:
            if (limit := min(spare // len(replies), _room(sequence))) < 1:
                continue
            made[sequence] = guesses = Guesses()
            looked = list(self._looked_up(sequence, limit)) if self._looks_up else []
            if self.drafter and not (looked and looked[0][2] > SURE):
                limits[sequence] = limit
                guesses.untried = looked[0][:2] if looked else None
                continue
            for token, kind, chance in looked:
                if not _take(guesses, outlook, token, kind, chance):
                    break
        if limits:
            self._draft(limits, made, outlook)
        return made

    def learn(self, request: Request, guesses: Guesses, given: list[int]) -> None:
        """`given` is what the reply chose in the step."""
        tried = [*zip(guesses.tokens, guesses.kinds, strict=True), guesses.untried]
        for guess, token in zip(tried, given, strict=False):
            if guess:
                self._odds.add(guess[1], guess[0] == token)
                if isinstance(guess[1], tuple):
                    self._odds.add("draft", guess[0] == token)
        if request.counted and request.uses_cache:
            self._cache.tally.update(
                guessed_tokens=len(guesses.tokens), accepted_tokens=len(given) - 1
            )

    def _looked_up(self, sequence: Sequence, limit: int) -> Iterator[tuple[int, int, float]]:
        """Each token, the class of the agreement behind it, and its chance."""
        request, (tokens, agreed) = sequence.request, look_up(sequence.tokens, limit)
        if agreed < LONGEST and request.reads_cache:
            cached = self._cache.index.following(request.namespace, sequence.tokens, limit)
            tokens, agreed = (cached, LONGEST) if len(cached) else (tokens, agreed)
        for length, token in enumerate(tokens.tolist(), agreed):
            kind = int(np.searchsorted([1, 2, 3, 5, 9, LONGEST - 1], length))
            yield token, kind, self._odds.of(kind, (0.1, 0.2, 0.35, 0.5, 0.7, 0.8, 0.95)[kind])

    def _draft(
        self, limits: Mapping[Sequence, int], made: Mapping[Sequence, Guesses], outlook: Outlook
    ) -> None:
        assert self.drafter
        usual, seconds = self._odds.of("draft", 0.7), self.drafter.seconds / len(limits)
        self._rested += 1
        if not outlook.pays(usual, seconds) and self._rested < RETRY_STEPS:
            return

        def heard(sequence: Sequence, token: int, probability: float) -> bool:
            kind, guesses = ("draft", int(probability * 5)), made[sequence]
            guesses.untried = None
            outlook.seconds += seconds
            chance = self._odds.of(kind, 0.25 + 0.7 * probability)
            taken = _take(guesses, outlook, token, kind, chance)
            return taken and outlook.pays(guesses.chance * usual, seconds)

        self._rested = 0
        try:
            self.drafter.draft(limits, heard)
        except Exception as error:  # only an optimisation is lost
            log.warning("the draft model failed with %s, and is used no more", type(error).__name__)
            self.drafter = None


def _take(guesses: Guesses, outlook: Outlook, token: int, kind: Hashable, chance: float) -> bool:
    if not outlook.pays(guesses.chance * chance):
        guesses.untried = token, kind
        return False
    guesses.tokens.append(token)
    guesses.kinds.append(kind)
    guesses.chance *= chance
    outlook.add(guesses.chance)
    return True


def _room(sequence: Sequence) -> int:
    """How many more rows the reply could use."""
    request, reply = sequence.request, sequence.request.reply
    if not reply or isinstance(reply, FedReply) or request.background:
        return 0
    room = min(MOST_GUESSES, reply.limit - len(reply.tokens) - 1)
    return room if request.reach_at(len(sequence.tokens) + room) == request.rope_length else 0
