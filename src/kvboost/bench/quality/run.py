"""Asks the cases: once with a full read, and once under each setting."""

import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from hashlib import blake2b
from pathlib import Path
from typing import Any

import numpy as np
import torch

import kvboost
from kvboost.api import KVBoost, client_of
from kvboost.bench.quality.cases import Case
from kvboost.bench.quality.notebook import Notebook
from kvboost.engine.input_processor import namespace_of
from kvboost.options import Generation, GenerationMode, Options
from kvboost.results import GenerationResult
from kvboost.sampling.divergence import divergence

BATCH = 12  # replies that are decoded together
DECIDING = (
    "cache",
    "engine",
    "kernels",
    "model",
    "reuse",
    "sampling",
)  # what a reused answer rests on


@dataclass(frozen=True)
class Answer:
    text: str
    same: bool  # as the full read's
    divergence: float
    reused: float
    recomputed: float  # repaired tokens, as a share of those found
    repaired_tokens: int


class Examiner:
    """No answer is stored in the cache, so each setting meets only what a case's `seen` left."""

    def __init__(self, engine: KVBoost, notebook: Notebook, report: Callable[[str], None]) -> None:
        self._engine, self._notebook, self.report = engine, notebook, report
        # Logits tell apart weights, dtypes and kernels; the source tells apart repairs.
        probe = engine.generate("The model's fingerprint", 1, GenerationMode.BASELINE)
        self._model = blake2b(probe.first_token_logits.numpy().tobytes()).hexdigest()
        root = Path(kvboost.__file__).parent
        files = sorted(file for name in DECIDING for file in (root / name).rglob("*.py"))
        self._source = blake2b(b"".join(file.read_bytes() for file in files)).hexdigest()

    def answers(
        self, task: str, cases: Sequence[Case], settings: Sequence[Options]
    ) -> tuple[list[str], list[list[Answer]]]:
        """The full reads' texts, and each setting's answers."""
        texts: list[str] = []
        answers: list[list[Answer]] = [[] for _ in settings]
        for start in range(0, len(cases), BATCH):
            self.report(f"{task}: case {start + 1} of {len(cases)}")
            batch = cases[start : start + BATCH]
            full = self._full_reads(batch)
            texts += [text for text, _ in full]
            for setting, own in zip(settings, answers, strict=True):
                own += self._reused_reads(batch, full, setting)
        return texts, answers

    def speedups(self, task: str, case: Case, settings: Sequence[Options]) -> list[float]:
        """Of the first token, alone on the machine, over a full read made just before."""
        self.report(f"{task}: timing")
        brief = [replace(case, reply_tokens=1)]
        full = self._ask(brief, GenerationMode.BASELINE)[0].ttft_ms
        return [full / self._reuse(brief, setting)[0].ttft_ms for setting in settings]

    def _full_reads(self, cases: Sequence[Case]) -> list[tuple[str, torch.Tensor]]:
        keys = [(self._model, case.prompt, case.reply_tokens, case.stop) for case in cases]
        kept = [self._notebook.get(*key) for key in keys]
        missing = [number for number, entry in enumerate(kept) if not entry]
        with client_of(self._engine).private_namespace() as own:  # a common prefix is read once
            results = self._ask(
                [cases[n] for n in missing], GenerationMode.PREFIX_CACHE, tenant=own
            )
        for number, result in zip(missing, results, strict=True):
            value = {"text": result.output_text, "tokens": result.token_ids}
            data = result.first_token_logits.numpy().tobytes()
            self._notebook.put(*keys[number], value=value, data=data)
            kept[number] = value, data
        return [
            (value["text"], torch.tensor(np.frombuffer(data, np.float32)))
            for value, data in filter(None, kept)
        ]

    def _reused_reads(
        self, cases: Sequence[Case], full: Sequence[tuple[str, torch.Tensor]], setting: Options
    ) -> list[Answer]:
        asked = [(case.seen, case.prompt, case.reply_tokens, case.stop) for case in cases]
        key = self._model, self._source, repr(setting), asked
        if kept := self._notebook.get(*key):
            return [Answer(**each) for each in kept[0]]
        answers = [
            Answer(
                text=result.output_text,
                same=result.output_text == text,
                divergence=divergence(logits, result.first_token_logits),
                reused=result.kv_reuse_ratio,
                recomputed=result.repaired_tokens
                / max(1, result.repaired_tokens + result.moved_tokens),
                repaired_tokens=result.repaired_tokens,
            )
            for result, (text, logits) in zip(self._reuse(cases, setting), full, strict=True)
        ]
        self._notebook.put(*key, value=[asdict(each) for each in answers])
        return answers

    def _reuse(self, cases: Sequence[Case], setting: Options) -> list[GenerationResult]:
        for case in cases:
            for text in case.seen:
                self._engine.warm(text, cache_salt=case.corpus)
        with client_of(self._engine).between_steps() as core:
            for corpus in {case.corpus for case in cases}:
                core.cache.quantize(namespace_of(corpus))
        return self._ask(
            cases, GenerationMode.CHUNK_KV_REUSE, repair_options=setting, read_only=True
        )

    def _ask(
        self, cases: Sequence[Case], mode: GenerationMode, **fields: Any
    ) -> list[GenerationResult]:
        client, entered = client_of(self._engine), time.perf_counter()
        sequences = [
            client.inputs.for_generation(
                case.prompt,
                Generation(case.reply_tokens, mode, stop=case.stop, cache_salt=case.corpus),
                in_stats=False,
                **fields,
            )
            for case in cases
        ]
        client.run(sequences)
        return [sequence.output.result(entered) for sequence in sequences]
