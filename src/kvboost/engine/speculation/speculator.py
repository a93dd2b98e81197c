"""Proposes draft tokens for decoding sequences, as many as are expected to pay for their rows."""

import logging
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from kvboost.cache.manager import KVCacheManager
from kvboost.engine.request import Task
from kvboost.engine.sequence import Sequence, Status
from kvboost.engine.speculation.costs import AcceptanceRates, StepCost, StepEstimate
from kvboost.engine.speculation.ngram import MAX_NGRAM, propose_ngram

MAX_DRAFT_TOKENS = 32  # for one sequence in a step
RETRY_STEPS = 64  # after which a draft model that did not pay is tried again
CONFIDENT = 0.85  # an n-gram proposal with this acceptance rate needs no draft model

# N-gram proposals are grouped by the length of their match, each group with a prior rate.
NGRAM_LENGTHS = 1, 2, 3, 5, 9, MAX_NGRAM - 1
NGRAM_PRIORS = 0.1, 0.2, 0.35, 0.5, 0.7, 0.8, 0.95
DRAFT_MODEL = "draft model"  # the kind that covers all of the draft model's proposals

log = logging.getLogger("kvboost")


class DraftProposer(Protocol):
    seconds_per_token: float

    def propose(
        self, limits: Mapping[Sequence, int], offer: Callable[[Sequence, int, float], bool]
    ) -> None:
        """Pass each draft token and its probability to `offer`, until that returns False."""

    def reset(self) -> None: ...


class Proposal(NamedTuple):
    token: int
    kind: Hashable  # the group whose acceptance rate applies
    chance: float  # of acceptance, if the tokens before it are accepted


@dataclass
class Draft:
    """One sequence's draft tokens for one step."""

    proposals: list[Proposal] = field(default_factory=list)
    chance: float = 1  # that all of them are accepted
    # The first proposal that got no row. The last sampled token still shows if it was right.
    unverified: Proposal | None = None

    @property
    def tokens(self) -> list[int]:
        return [proposal.token for proposal in self.proposals]

    def add_if_it_pays(self, proposal: Proposal, estimate: StepEstimate) -> bool:
        if not estimate.pays(self.chance * proposal.chance):
            self.unverified = proposal
            return False
        self.proposals.append(proposal)
        self.chance *= proposal.chance
        estimate.add(self.chance)
        return True

    def truncate(self, count: int) -> None:
        if count < len(self.proposals):
            self.unverified = self.proposals[count]
            del self.proposals[count:]


class Speculator:
    """Combines the n-gram proposer and a draft model, by their measured costs and rates."""

    def __init__(
        self, cache: KVCacheManager, uses_ngrams: bool, draft_model: DraftProposer | None = None
    ) -> None:
        self._cache, self._uses_ngrams, self.draft_model = cache, uses_ngrams, draft_model
        self.enabled = uses_ngrams or draft_model is not None
        self.step_cost, self._rates = StepCost(), AcceptanceRates()
        self._steps_without_model = 0

    def propose(self, rows: Mapping[Sequence, int], budget: int) -> dict[Sequence, Draft]:
        """Draft for the decoding sequences of a step, within what its `rows` leave of `budget`."""
        if not self.enabled or not (line := self.step_cost.line()):
            return {}
        (fixed, per_row), total = line, sum(rows.values())
        decoding = [sequence for sequence in rows if sequence.status is Status.DECODING]
        estimate = StepEstimate(len(decoding), fixed + total * per_row, per_row)
        drafts, for_model = {}, {}
        for sequence in decoding:
            if (limit := min((budget - total) // len(decoding), _draft_limit(sequence))) < 1:
                continue
            drafts[sequence] = draft = Draft()
            ngrams = list(self._ngram_proposals(sequence, limit)) if self._uses_ngrams else []
            if self.draft_model and not (ngrams and ngrams[0].chance > CONFIDENT):
                for_model[sequence] = limit
                draft.unverified = ngrams[0] if ngrams else None
                continue
            for proposal in ngrams:
                if not draft.add_if_it_pays(proposal, estimate):
                    break
        if self.draft_model and for_model:
            self._run_draft_model(self.draft_model, for_model, drafts, estimate)
        return drafts

    def record(self, draft: Draft, sampled: list[int]) -> None:
        """Update the acceptance rates with the tokens that the step sampled."""
        for proposal, token in zip([*draft.proposals, draft.unverified], sampled, strict=False):
            if proposal:
                self._rates.add(proposal.kind, proposal.token == token)
                if isinstance(proposal.kind, tuple):
                    self._rates.add(DRAFT_MODEL, proposal.token == token)

    def reset(self) -> None:
        if self.draft_model:
            self.draft_model.reset()

    def _ngram_proposals(self, sequence: Sequence, limit: int) -> Iterator[Proposal]:
        """Propose from the sequence itself, or from cached text if that matches for longer."""
        tokens, matched = propose_ngram(sequence.tokens, limit)
        if matched < MAX_NGRAM and sequence.reads_cache:
            cached = self._cache.index.continuation(
                sequence.lookup.namespace, sequence.tokens, limit
            )
            tokens, matched = (cached, MAX_NGRAM) if len(cached) else (tokens, matched)
        for length, token in enumerate(tokens.tolist(), matched):
            kind = int(np.searchsorted(NGRAM_LENGTHS, length))
            yield Proposal(token, kind, self._rates.of(kind, NGRAM_PRIORS[kind]))

    def _run_draft_model(
        self,
        model: DraftProposer,
        limits: Mapping[Sequence, int],
        drafts: Mapping[Sequence, Draft],
        estimate: StepEstimate,
    ) -> None:
        rate, seconds = self._rates.of(DRAFT_MODEL, 0.7), model.seconds_per_token / len(limits)
        self._steps_without_model += 1
        if not estimate.pays(rate, seconds) and self._steps_without_model < RETRY_STEPS:
            return

        def offer(sequence: Sequence, token: int, probability: float) -> bool:
            kind, draft = (DRAFT_MODEL, int(probability * 5)), drafts[sequence]
            draft.unverified = None
            estimate.seconds += seconds
            chance = self._rates.of(kind, 0.25 + 0.7 * probability)
            added = draft.add_if_it_pays(Proposal(token, kind, chance), estimate)
            return added and estimate.pays(draft.chance * rate, seconds)

        self._steps_without_model = 0
        try:
            model.propose(limits, offer)
        except Exception as error:  # decoding can go on without it
            log.warning("the draft model failed with %s, and is used no more", type(error).__name__)
            self.draft_model = None


def _draft_limit(sequence: Sequence) -> int:
    """Return the most draft tokens that a sequence could use, without crossing a RoPE switch."""
    request = sequence.request
    if request.task is not Task.GENERATE or request.background:
        return 0
    limit = min(MAX_DRAFT_TOKENS, request.max_tokens - len(sequence.output.token_ids) - 1)
    same_scaling = sequence.rope_length_at(len(sequence.tokens) + limit) == sequence.rope_length
    return limit if same_scaling else 0
