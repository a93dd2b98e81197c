"""Runs the quality cases: once with a full prefill, and once under each setting."""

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
from kvboost.bench.quality.result_cache import ResultCache
from kvboost.engine.input_processor import namespace_of
from kvboost.options import Generation, GenerationMode, Options
from kvboost.results import GenerationResult
from kvboost.sampling.divergence import divergence

BATCH_SIZE = 12  # cases that are decoded together
# The source that determines an answer with KV reuse. Saved answers go stale when it changes.
DECIDING_PACKAGES = ("cache", "chat", "engine", "kernels", "model", "reuse", "sampling")
DECIDING_MODULES = ("rope.py", "step.py")


@dataclass(frozen=True)
class Answer:
    """One case's output with KV reuse, compared with that of a full prefill."""

    text: str
    same: bool  # whether the text equals that of a full prefill
    divergence: float
    reused: float
    recomputed: float  # repaired tokens, as a fraction of the moved and repaired tokens
    repaired_tokens: int


def source_hash(root: Path) -> str:
    """Return a hash of the source that determines an answer, in the package at `root`."""
    files = [file for name in DECIDING_PACKAGES for file in (root / name).rglob("*.py")]
    files += [root / name for name in DECIDING_MODULES]
    return blake2b(b"".join(file.read_bytes() for file in sorted(files))).hexdigest()


class Evaluator:
    """Runs cases on an engine, and saves their answers in a result cache.

    A case's own KV is never stored where a setting could reuse it, so each setting sees only the
    texts in `Case.seen`.
    """

    def __init__(
        self, engine: KVBoost, result_cache: ResultCache, report: Callable[[str], None]
    ) -> None:
        self._engine, self._result_cache, self.report = engine, result_cache, report
        # The logits identify the weights, dtype and kernels. The source identifies the repair.
        probe = engine.generate("The model's fingerprint", 1, GenerationMode.BASELINE)
        self._model_hash = blake2b(probe.first_token_logits.numpy().tobytes()).hexdigest()
        self._source_hash = source_hash(Path(kvboost.__file__).parent)

    def answers(
        self, task: str, cases: Sequence[Case], settings: Sequence[Options]
    ) -> tuple[list[str], list[list[Answer]]]:
        """Return the output texts of a full prefill, and the answers under each setting."""
        texts: list[str] = []
        answers: list[list[Answer]] = [[] for _ in settings]
        for start in range(0, len(cases), BATCH_SIZE):
            self.report(f"{task}: case {start + 1} of {len(cases)}")
            batch = cases[start : start + BATCH_SIZE]
            full = self._full_prefills(batch)
            texts += [text for text, _ in full]
            for setting, setting_answers in zip(settings, answers, strict=True):
                setting_answers += self._answers_with_reuse(batch, full, setting)
        return texts, answers

    def speedups(self, task: str, case: Case, settings: Sequence[Options]) -> list[float]:
        """Return each setting's TTFT speed-up over a full prefill that runs just before.

        Each request runs alone.
        """
        self.report(f"{task}: timing")
        one_token = [replace(case, output_tokens=1)]
        full = self._generate(one_token, GenerationMode.BASELINE)[0].ttft_ms
        return [
            full / self._generate_with_reuse(one_token, setting)[0].ttft_ms for setting in settings
        ]

    def _full_prefills(self, cases: Sequence[Case]) -> list[tuple[str, torch.Tensor]]:
        """Return each case's output text and first-token logits with a full prefill."""
        keys = [(self._model_hash, case.prompt, case.output_tokens, case.stop) for case in cases]
        saved = [self._result_cache.get(*key) for key in keys]
        missing = [number for number, entry in enumerate(saved) if not entry]
        # Prefix caching is exact, and lets the cases prefill a common prefix only once.
        with client_of(self._engine).private_namespace() as tenant:
            results = self._generate(
                [cases[n] for n in missing], GenerationMode.PREFIX_CACHE, tenant=tenant
            )
        for number, result in zip(missing, results, strict=True):
            value = {"text": result.output_text, "tokens": result.token_ids}
            data = result.first_token_logits.numpy().tobytes()
            self._result_cache.put(*keys[number], value=value, data=data)
            saved[number] = value, data
        return [
            (value["text"], torch.tensor(np.frombuffer(data, np.float32)))
            for value, data in filter(None, saved)
        ]

    def _answers_with_reuse(
        self, cases: Sequence[Case], full: Sequence[tuple[str, torch.Tensor]], setting: Options
    ) -> list[Answer]:
        """Return each case's answer under `setting`, from the result cache if it is there."""
        inputs = [(case.seen, case.prompt, case.output_tokens, case.stop) for case in cases]
        key = self._model_hash, self._source_hash, repr(setting), inputs
        if saved := self._result_cache.get(*key):
            return [Answer(**fields) for fields in saved[0]]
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
            for result, (text, logits) in zip(
                self._generate_with_reuse(cases, setting), full, strict=True
            )
        ]
        self._result_cache.put(*key, value=[asdict(answer) for answer in answers])
        return answers

    def _generate_with_reuse(
        self, cases: Sequence[Case], setting: Options
    ) -> list[GenerationResult]:
        """Warm the cases' texts, quantize their KV if that is enabled, and run the cases."""
        for case in cases:
            for text in case.seen:
                self._engine.warm(text, cache_salt=case.corpus)
        with client_of(self._engine).between_steps() as core:
            for corpus in {case.corpus for case in cases}:
                core.cache.quantize(namespace_of(corpus))
        return self._generate(
            cases, GenerationMode.CHUNK_KV_REUSE, repair_options=setting, read_only=True
        )

    def _generate(
        self, cases: Sequence[Case], mode: GenerationMode, **fields: Any
    ) -> list[GenerationResult]:
        """Run the cases as one batch. `fields` are set on each request."""
        client, entered = client_of(self._engine), time.perf_counter()
        sequences = [
            client.inputs.for_generation(
                case.prompt,
                Generation(case.output_tokens, mode, stop=case.stop, cache_salt=case.corpus),
                is_user_request=False,
                **fields,
            )
            for case in cases
        ]
        client.run(sequences)
        return [sequence.output.result(entered) for sequence in sequences]
