"""Runs the parts of the speed benchmark."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from kvboost.api import KVBoost, client_of
from kvboost.bench import prose
from kvboost.bench.speed import overheads
from kvboost.bench.speed.accuracy import Accuracy, AllLogits, accuracies, kvboost_logits
from kvboost.bench.speed.breakdown import Breakdown, breakdowns
from kvboost.bench.speed.comparison import Comparison, Outcome, Report
from kvboost.bench.speed.peers import PeerNotes, load_peers, source_options, why_left_out
from kvboost.bench.speed.plan import Plan
from kvboost.bench.speed.roofline import measure_limits
from kvboost.bench.speed.startup import Start, starts
from kvboost.bench.speed.workloads import Workload, of_length, workloads
from kvboost.errors import ModelError
from kvboost.model import gguf_path, load_model

SWEPT_PASSAGES, SWEPT_WORKLOADS = 5, ("cold", "document", "header", "decode")  # for each model
HEADER_GROWTH = 64  # the most tokens by which a prompt of the `lengths` part exceeds its length
LEAST_CONTEXT = 1024  # of a worker, which also has to hold the warm-up prompts


@dataclass(frozen=True)
class Overheads:
    misses: list[overheads.Miss]
    matching: list[overheads.Matching]
    conversation: list[overheads.Turn]
    memory: overheads.Memory


class Benchmark:
    """One run of the speed benchmark. Each part is run by the method of the same name."""

    def __init__(
        self, engine: KVBoost, model: str, options: dict[str, Any], plan: Plan, report: Report
    ) -> None:
        self._engine, self._model, self._options = engine, model, options
        self._plan, self._report = plan, report
        self._peers, self.notes = ExitStack(), PeerNotes()
        report("measuring the machine", 0)
        runner = client_of(engine).runner  # the roofline assumes dense layers in 16 bits
        is_dense = runner.cache_spec.is_uniform and any(
            x.endswith("mlp.up_proj") for x in runner.linears
        )
        has_roofline = runner.fused_layers and is_dense and not gguf_path(model, engine.options)
        self.limits = measure_limits(runner.kernels) if has_roofline else None

    def parts(self) -> Iterator[tuple[str, Any]]:
        """Run the plan's parts, and yield the name and result of each."""
        with self._peers:
            for name in self._plan.parts:
                yield name, getattr(self, name)()

    def race(self) -> list[Outcome]:
        """Compare KVBoost with the peer engines on the plan's workloads."""
        return self._comparison.run(self._selected_workloads(), self._plan.rounds, self._report)

    def breakdown(self) -> list[Breakdown]:
        ttft_workloads = [
            workload for workload in self._selected_workloads() if workload.timed == "first token"
        ]
        return breakdowns(self._engine, ttft_workloads, self._report)

    def lengths(self) -> list[Outcome]:
        """Compare the engines at each prompt length, capped to fit the model's context."""
        return self._comparison.run(self._swept_lengths, self._plan.rounds, self._report)

    def models(self) -> dict[str, list[Outcome]]:
        """Compare the engines on each of the plan's models."""
        self._close_peers()  # only one model's peers are in memory at a time
        return {name: self._compare_on_model(name) for name in self._plan.models}

    def overheads(self) -> Overheads:
        engine, plan = self._engine, self._plan
        short, cold = (self._workloads[name].prompts[0] for name in ("short", "cold"))
        self._report("cache miss overhead", 0)
        misses = [
            overheads.miss(engine, short, 5 * plan.rounds),
            overheads.miss(engine, cold, plan.rounds),
        ]
        self._report("matching", 0.4)
        matching = [overheads.matching(tokens) for tokens in plan.cached_tokens]
        self._report("multi-turn conversation", 0.6)
        turns = plan.turns if engine.tokenizer.chat_template else 0
        conversation = overheads.conversation(engine, turns, plan.output_tokens)
        self._report("peak memory", 0.8)
        memory = overheads.memory(engine, self._model, self._options, cold)
        return Overheads(misses, matching, conversation, memory)

    def accuracy(self) -> list[Accuracy]:
        """Compare the predictions of KVBoost and llama.cpp with the 16-bit model's, in float32."""
        self._close_peers()
        engine, plan = self._engine, self._plan
        options = source_options(engine.options) if plan.source_model else engine.options
        self._report("accuracy: loading the reference", 0)
        reference = load_model(plan.source_model or self._model, replace(options, dtype="float32"))
        if reference.config.get_text_config().vocab_size != client_of(engine).runner.vocab_size:
            raise ModelError(
                f"{plan.source_model} and {self._model} have different vocabularies; "
                "--source-model must be the checkpoint that was quantized"
            )
        ids = engine.tokenizer.encode("\n\n".join(prose.passages(engine.tokenizer, plan.passages)))
        engines: dict[str, AllLogits] = {"KVBoost": partial(kvboost_logits, engine)}
        with ExitStack() as stack:
            if file_and_threads := self._llama_arguments():
                from kvboost.bench.speed.llama import llama_peers

                file, threads = file_and_threads
                peers = stack.enter_context(llama_peers(file, engine.tokenizer, threads))
                engines |= {peer.name: peer.all_logits for peer in peers}
            return accuracies(reference, engines, ids, self._report)

    def startup(self) -> list[Start]:
        self._close_peers()
        document, llama = self._workloads["cold"].prompts[0], self._llama_arguments()
        return starts(self._model, self._options, document, llama, self._plan.rounds, self._report)

    def _llama_arguments(self) -> tuple[Path, int] | None:
        """Return the model's GGUF file and the threads, if llama.cpp is to run that file."""
        engine, plan = self._engine, self._plan
        if "llama.cpp" not in plan.peers or why_left_out("llama.cpp", self._model, engine, plan):
            return None
        file = gguf_path(self._model, engine.options)
        return (file, client_of(engine).runner.kernels.threads) if file else None

    def _close_peers(self) -> None:
        self._peers.close()
        vars(self).pop("_comparison", None)

    @cached_property
    def _comparison(self) -> Comparison:
        planned = self._selected_workloads()
        planned += self._swept_lengths if "lengths" in self._plan.parts else []
        return self._peers.enter_context(self._with_peers(self._model, self._engine, planned))

    @contextmanager
    def _with_peers(
        self, name: str, engine: KVBoost, planned: list[Workload]
    ) -> Iterator[Comparison]:
        self._report("loading the peer engines", 0)
        longest = max(LEAST_CONTEXT, *(each.longest(engine.tokenizer) for each in planned))
        longest = min(longest, engine.context_length)
        plan = self._plan if name == self._model else replace(self._plan, source_model=None)
        with load_peers(name, engine, plan, longest, self.notes, self._report) as peers:
            yield Comparison(engine, peers, self.limits, self.notes.failures, plan.contenders_only)

    @cached_property
    def _swept_lengths(self) -> list[Workload]:
        longest = self._engine.context_length - HEADER_GROWTH
        lengths = dict.fromkeys(min(length, longest) for length in self._plan.lengths)
        return [workload for n in lengths for workload in of_length(self._engine.tokenizer, n)]

    @cached_property
    def _workloads(self) -> dict[str, Workload]:
        all_workloads = workloads(
            self._engine.tokenizer, self._plan.passages, self._plan.output_tokens
        )
        return {workload.name: workload for workload in all_workloads}

    def _selected_workloads(self) -> list[Workload]:
        return [
            workload for name, workload in self._workloads.items() if name in self._plan.workloads
        ]

    def _compare_on_model(self, name: str) -> list[Outcome]:
        self._report(f"loading {name}", 0)
        with KVBoost.from_pretrained(name, **self._options) as engine:
            passages = min(SWEPT_PASSAGES, self._plan.passages)
            all_workloads = workloads(engine.tokenizer, passages, self._plan.output_tokens)
            swept = [workload for workload in all_workloads if workload.name in SWEPT_WORKLOADS]
            with self._with_peers(name, engine, swept) as comparison:
                return comparison.run(swept, self._plan.rounds, self._report)
