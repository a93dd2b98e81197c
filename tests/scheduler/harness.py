"""A real scheduler and cache manager around a make-believe model that needs no tensors."""

from types import SimpleNamespace

import numpy as np

from kvboost.cache.index import Chunker
from kvboost.cache.manager import KVCacheManager
from kvboost.cache.spec import KVCacheSpec
from kvboost.cache.storage import NullStorage
from kvboost.cache.windows import WindowedSlots
from kvboost.engine.outputs import OutputState
from kvboost.engine.request import Request, Task
from kvboost.engine.scheduler import Scheduler, SchedulerConfig
from kvboost.engine.sequence import Sequence
from kvboost.engine.speculation.speculator import Speculator
from kvboost.options import Generation, GenerationMode, Options
from kvboost.rope import RopeScaling
from kvboost.step import MoveKV, RowsOutput, SampledToken, SamplerOutput, StepOutput

ONE_LAYER = KVCacheSpec.uniform(1, 1, 1, np.dtype("f2"))
PASS_SECONDS = 100  # and one more for each row
TOKENIZER = SimpleNamespace(decode=lambda tokens, **_: "." * len(tokens))


def text(seed, length):
    return np.random.default_rng(seed).integers(100, 10_000, length).tolist()


def next_token(tokens):
    """The make-believe model's choice, which loops so that n-gram drafts are often right."""
    return (tokens[-1] + 1 + (len(tokens) % 13 == 0)) % 7


def expected_output(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(next_token(tokens))
    return tokens[len(prompt) :]


def sequence_of(request):
    return Sequence(request, OutputState(request, TOKENIZER), RopeScaling())


class Harness:
    """Each slot's "KV" is the token written there, so a wrong or reused slot shows."""

    def __init__(self, slots=1000, drafts=False, spec=ONE_LAYER, **options):
        options = Options(**{"chunk_size": 16} | options)
        windows = WindowedSlots(spec, slots, self._relocate) if spec is not ONE_LAYER else None
        storage = NullStorage(spec, slots, windows=windows)
        self.cache = KVCacheManager(storage, Chunker(options.chunk_size), options)
        speculator = Speculator(self.cache, uses_ngrams=drafts)
        speculator.step_cost = SimpleNamespace(line=lambda: (PASS_SECONDS, 1), add=lambda *_: None)
        config = SchedulerConfig(
            options, options.max_step_tokens, new_heal=sequence_of if options.heal else None
        )
        self.scheduler = Scheduler(config, self.cache, speculator)
        self.windows, self.plans = windows, []
        maps = (windows.unwindowed, windows.windowed) if windows else ()
        self.memories = {x: np.full(x.capacity, -1) for x in maps} or {None: np.full(slots, -1)}

    def add(self, prompt, max_tokens=1, task=Task.GENERATE, mode="chunk_kv_reuse", **fields):
        prompt, mode = np.array(prompt, np.int32), GenerationMode(mode)
        generation = Generation(priority=fields.pop("priority", 0))
        fields = {"generation": generation, "mode": mode, "max_tokens": max_tokens} | fields
        request = Request(prompt, task, **fields)
        sequence = sequence_of(request)
        self.scheduler.add([sequence])
        return sequence

    def warm(self, prompt, **fields):
        self.add(prompt, 0, Task.PREFILL_ONLY, "prefix_cache", **fields)
        self.run()
        self.plans.clear()

    def step(self):
        self.plans.append(plan := self.scheduler.schedule())
        self.execute(plan)
        return plan

    def execute(self, plan):
        if plan.is_empty:
            return
        if plan.kv_edit and isinstance(move := plan.kv_edit.operation, MoveKV):
            for slot_map, memory in self.memories.items():
                physical = slot_map.of if slot_map else np.asarray
                memory[physical(move.targets)] = memory[physical(move.sources)]
        outputs = tuple(self._compute(scheduled) for scheduled in plan.batch)
        seconds = PASS_SECONDS + sum(len(x.tokens) for each in plan.batch for x in each.row_groups)
        sampled = [self._sample(scheduled.sampling) for scheduled in plan.batch]
        self.scheduler.update(plan, StepOutput(outputs, seconds), sampled)

    def run(self):
        scheduler = self.scheduler
        for _ in range(10_000):
            if not (scheduler.arrivals or scheduler.waiting or scheduler.running):
                stats = scheduler.stats()
                assert stats["free_slots"] + stats["cached_slots"] == stats["total_slots"]
                return stats
            self.step()
        raise AssertionError("the scheduler makes no progress")

    def rows(self):
        """Return, for each forward pass so far, every sequence's number of rows."""
        return [[each.num_rows for each in plan.batch] for plan in self.plans if plan.batch]

    def _compute(self, scheduled):
        for slot_map, memory in self.memories.items():
            for rows in scheduled.row_groups:
                segment = rows.segment
                table = slot_map.table_of(segment) if slot_map else segment.table
                memory[table[segment.index]] = rows.tokens
            if task := scheduled.sampling:
                window = slot_map and slot_map.window
                first = max(0, segment.index[0] - window + 1) if window else 0
                seen = memory[table[first : len(segment.visible)]]
                assert (
                    seen.tolist()
                    == [*task.history, *task.draft_tokens][
                        first : len(segment.visible) if task.prompt_targets is not None else None
                    ]
                )
        if rows.early_exit:
            return RowsOutput(None, np.ones(len(rows.tokens)))
        shape = segment.scored_queries, 1, len(segment.table)
        return RowsOutput(None, np.ones(shape) if segment.scored_queries else None)

    def _relocate(self, slot_map, old, new):
        memory = self.memories[slot_map]
        memory[new] = memory[old]
        memory[slot_map.touched :] = -1

    def _sample(self, task):
        if not task or not task.samples:
            return SamplerOutput(logits=task and "logits")
        tokens, sampled = task.history.tolist(), []
        for draft in [*task.draft_tokens, None]:
            tokens.append(next_token(tokens))
            sampled.append(SampledToken(tokens[-1]))
            if tokens[-1] != draft:
                break
        return SamplerOutput(tuple(sampled), logits="logits")
