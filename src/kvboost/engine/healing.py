"""The scheduler's part for healing: what to prefill exactly, and how fast beside decoding.

A heal is a background request for the tokens of a sequence that was served from approximate KV.
A decode step is bound by memory, so a few of its rows can join each one at little cost.

A prompt that is not known to be part of a conversation may never recur. So its heal takes only
spare room, and its KV is evicted first until it gets a hit.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from kvboost.engine.request import Request, Task
from kvboost.engine.sequence import Sequence
from kvboost.errors import BudgetError
from kvboost.options import Generation, GenerationMode
from kvboost.results import TokenKind

BACKLOG = 32  # sequences; the least urgent are dropped
# A running reply is healed further after this many tokens. The next turn prefills so few exactly.
MIN_OUTPUT_TOKENS = 16
SLOWDOWN = 0.15  # the share of time that healing may add to decoding's forward passes
MIN_ROWS, MAX_ROWS = 4, 64  # in a step. Fewer would not repay reading the heal's KV
RETIMING_STEPS = 16  # after which a step runs without a heal, to time decoding alone
DECAY = 0.8  # of the moving averages


@dataclass(eq=False)
class _Job:
    served: Sequence
    healed_length: int = 0
    lacked_room: bool = False  # so it is tried once more, when its reply has freed its slots

    @property
    def length(self) -> int:
        """How many tokens there are to heal. The last output token never had KV."""
        return max(len(self.served.request.prompt), len(self.served.tokens) - 1)

    @property
    def is_ready(self) -> bool:
        has_grown = self.length - self.healed_length >= MIN_OUTPUT_TOKENS
        return self.served.is_done or (
            not self.lacked_room and (not self.healed_length or has_grown)
        )

    @property
    def expendable_from(self) -> int | None:
        """Where the heal begins, or None if it is a known conversation's."""
        first = self.served.output.spans[0]
        return None if self.served.expected_turns else first.end * (first.kind is TokenKind.EXACT)

    @property
    def urgency(self) -> tuple[bool, bool, int]:
        """Known conversations come first, then other chats, and the newest of each kind."""
        request = self.served.request
        return self.served.expected_turns > 0, request.reply is not None, request.id


class Healer:
    """Keeps the sequences that wait to be healed. One heal runs at a time."""

    def __init__(
        self, new_sequence: Callable[[Request], Sequence] | None, has_spare: Callable[[int], bool]
    ) -> None:
        self._has_spare = has_spare
        self._new_sequence, self.is_enabled = new_sequence, new_sequence is not None
        self._jobs: list[_Job] = []
        self._active: _Job | None = None
        self.sequence: Sequence | None = None  # the heal that is waiting or running
        self.num_healed = 0

    def __len__(self) -> int:
        return len(self._jobs)

    def add(self, served: Sequence) -> None:
        """Take note of a user's prompt that has been prefilled. It replaces its earlier turns."""
        jobs = [job for job in self._jobs if not served.continues(job.served)]
        if self.is_enabled and served.output.count(TokenKind.MOVED):
            jobs.append(_Job(served))
        self._jobs = sorted(jobs, key=lambda job: job.urgency)[-BACKLOG:]

    def start(self) -> Sequence | None:
        """Return a heal for the most urgent sequence, unless there is none or one is under way."""
        self.collect()
        for job in [] if self.sequence else [job for job in self._jobs[::-1] if job.is_ready]:
            if heal := self._heal_of(job):
                self.sequence, self._active, heal.turn = heal, job, job.served.turn
                return heal
            job.lacked_room = True
            if job.served.is_done:
                self._jobs.remove(job)
        return None

    def _heal_of(self, job: _Job) -> Sequence | None:
        """Return a job's heal, or None if there is no room for it."""
        assert self._new_sequence
        if (start := job.expendable_from) is None or self._has_spare(job.length - start):
            with suppress(BudgetError):
                return self._new_sequence(_heal_request(job))
        return None

    def collect(self) -> None:
        """Account for a heal that has ended. One that was aborted will go on from its cached KV."""
        heal, job = self.sequence, self._active
        if heal and job and heal.is_done:
            self.sequence = self._active = None
            if heal.output.is_prefilled:
                job.healed_length = len(heal.tokens)
            is_healed = job.served.is_done and job.healed_length == job.length
            if job in self._jobs and (is_healed or heal.output.error):
                self._jobs.remove(job)
                self.num_healed += not heal.output.error
        self._jobs = [job for job in self._jobs if not job.served.output.error]

    def reset(self) -> None:
        self._jobs, self.num_healed = [], 0


def _heal_request(job: _Job) -> Request:
    served = job.served.request
    return replace(
        served.as_background(),
        prompt=job.served.tokens[: job.length],
        task=Task.PREFILL_ONLY,
        generation=Generation(mode=GenerationMode.PREFIX_CACHE),
        max_tokens=0,
        original_prompt_length=len(served.prompt),
        expendable_from=job.expendable_from,
    )


class HealPace:
    """Gives a heal as many rows as slow decoding by `SLOWDOWN`, from the measured steps.

    Each decode step earns that share of its usual time as credit, and a heal's rows spend it.
    """

    def __init__(self) -> None:
        self._num_decoding = self._steps_since_timing = 0
        self._step_seconds = self._row_seconds = self._credit = 0.0

    def rows(self) -> int:
        if not self._step_seconds or self._steps_since_timing >= RETIMING_STEPS:
            return 0
        rows = int(self._credit / self._row_seconds)
        return min(rows, MAX_ROWS) if rows >= MIN_ROWS else 0

    def record(self, seconds: float, num_decoding: int, heal_rows: int) -> None:
        """Record a step in which `num_decoding` sequences decoded beside `heal_rows` rows."""
        if num_decoding != self._num_decoding:
            self._num_decoding, self._step_seconds = num_decoding, 0
        if not heal_rows:
            usual = self._step_seconds or seconds
            self._step_seconds = DECAY * usual + (1 - DECAY) * min(seconds, 2 * usual)
            self._row_seconds, self._steps_since_timing = self._row_seconds or seconds / 8, 0
        elif self._step_seconds:
            added = seconds - self._step_seconds
            row_seconds = max(added / heal_rows, self._step_seconds / MAX_ROWS / 4)
            row_seconds = min(row_seconds, 3 * self._row_seconds)  # one stall says little
            self._row_seconds = DECAY * self._row_seconds + (1 - DECAY) * row_seconds
            self._credit -= added
            self._steps_since_timing += 1
        # The limit keeps a single step from taking much more than twice as long as usual.
        limit = max(self._step_seconds, (MIN_ROWS + 1) * self._row_seconds)
        self._credit = min(max(self._credit + SLOWDOWN * self._step_seconds, -4 * limit), limit)
