"""Runs the parts of the speed benchmark."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from kvboost.api import KVBoost, client_of
from kvboost.bench.speed import overheads
from kvboost.bench.speed.breakdown import Breakdown, breakdowns
from kvboost.bench.speed.floor import measure_limits
from kvboost.bench.speed.peers import load_peers
from kvboost.bench.speed.plan import Plan
from kvboost.bench.speed.race import Outcome, Race, Report
from kvboost.bench.speed.workloads import Workload, of_length, workloads
from kvboost.model import gguf_path

SWEPT_PASSAGES, SWEPT_WORKLOADS = 5, ("cold", "document", "header", "decode")  # for each model
HEADER_GROWTH = 64  # tokens, at most, by which a sweep's prompts are longer than its length


@dataclass(frozen=True)
class Overheads:
    misses: list[overheads.Miss]
    matching: list[overheads.Matching]
    conversation: list[overheads.Turn]
    memory: overheads.Memory


class Benchmark:
    """Each part is the method of its name."""

    def __init__(
        self, engine: KVBoost, model: str, options: dict[str, Any], plan: Plan, report: Report
    ) -> None:
        self._engine, self._model, self._options = engine, model, options
        self._plan, self._report = plan, report
        self._peers = ExitStack()
        report("measuring the machine", 0)
        runner = client_of(engine).runner  # the floor is that of dense layers in 16 bits
        has_floor = runner.fused_layers and not gguf_path(model, engine.options)
        self.limits = measure_limits(runner.kernels) if has_floor else None

    def parts(self) -> Iterator[tuple[str, Any]]:
        with self._peers:
            for name in self._plan.parts:
                yield name, getattr(self, name)()

    def race(self) -> list[Outcome]:
        return self._race.run(self._chosen(), self._plan.rounds, self._report)

    def breakdown(self) -> list[Breakdown]:
        firsts = [each for each in self._chosen() if each.timed == "first token"]
        return breakdowns(self._engine, firsts, self._report)

    def lengths(self) -> list[Outcome]:
        longest = self._engine.context_length - HEADER_GROWTH
        lengths = dict.fromkeys(min(length, longest) for length in self._plan.lengths)
        swept = [each for n in lengths for each in of_length(self._engine.tokenizer, n)]
        return self._race.run(swept, self._plan.rounds, self._report)

    def models(self) -> dict[str, list[Outcome]]:
        self._peers.close()  # one model's peers at a time
        vars(self).pop("_race", None)
        return {name: self._race_model(name) for name in self._plan.models}

    def overheads(self) -> Overheads:
        engine, plan = self._engine, self._plan
        short, cold = (self._workloads[name].prompts[0] for name in ("short", "cold"))
        self._report("a miss", 0)
        misses = [
            overheads.miss(engine, short, 5 * plan.rounds),
            overheads.miss(engine, cold, plan.rounds),
        ]
        self._report("matching", 0.4)
        matching = [overheads.matching(tokens) for tokens in plan.cached_tokens]
        self._report("a conversation", 0.6)
        turns = plan.turns if engine.tokenizer.chat_template else 0
        conversation = overheads.conversation(engine, turns, plan.reply_tokens)
        self._report("memory", 0.8)
        memory = overheads.memory(engine, self._model, self._options, cold)
        return Overheads(misses, matching, conversation, memory)

    @cached_property
    def _race(self) -> Race:
        self._report("loading the peers", 0)
        peers = self._peers.enter_context(load_peers(self._model, self._engine, self._plan.peers))
        return Race(self._engine, peers, self.limits)

    @cached_property
    def _workloads(self) -> dict[str, Workload]:
        own = workloads(self._engine.tokenizer, self._plan.passages, self._plan.reply_tokens)
        return {each.name: each for each in own}

    def _chosen(self) -> list[Workload]:
        return [each for name, each in self._workloads.items() if name in self._plan.workloads]

    def _race_model(self, name: str) -> list[Outcome]:
        self._report(f"loading {name}", 0)
        with (
            KVBoost.from_pretrained(name, **self._options) as engine,
            load_peers(name, engine, self._plan.peers) as peers,
        ):
            passages = min(SWEPT_PASSAGES, self._plan.passages)
            own = workloads(engine.tokenizer, passages, self._plan.reply_tokens)
            swept = [each for each in own if each.name in SWEPT_WORKLOADS]
            return Race(engine, peers, self.limits).run(swept, self._plan.rounds, self._report)
