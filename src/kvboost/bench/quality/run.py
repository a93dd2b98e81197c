"""Runs the quality cases: once with a full prefill, and once under each setting."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from hashlib import blake2b
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load, save
from torch import Tensor

import kvboost
from kvboost.api import KVBoost, client_of
from kvboost.api.audit import check_same_vocabulary
from kvboost.api.replay import conversation_numbers, follow_replies, reply_logits
from kvboost.bench.quality.cases import Case
from kvboost.bench.quality.result_cache import ResultCache
from kvboost.cache.index import Namespace
from kvboost.engine.input_processor import namespace_of
from kvboost.errors import ContextLengthError
from kvboost.options import Generation, GenerationMode, Options
from kvboost.results import GenerationResult, Span, TokenKind
from kvboost.sampling.divergence import Agreement, Distributions, divergence

BATCH_SIZE = 12  # cases that are decoded together
SLOTS_PER_TOKEN = 3  # of a batch's prompts: for the cached text, its moved copy, and some to spare
EXACT, MOVED = GenerationMode.PREFIX_CACHE, GenerationMode.CHUNK_KV_REUSE
# Saved answers go stale when any source changes, except in these packages, which they never run.
UNRELATED_PACKAGES = "cli", "cluster", "integrations", "server"
SOURCE_SUFFIXES = ".py", ".c", ".h", ".so"  # a wheel has the kernels only in compiled form


@dataclass(frozen=True)
class Reference:
    """One case's reply from a full prefill."""

    text: str
    tokens: list[int]
    first_logits: Tensor
    distributions: Distributions


@dataclass(frozen=True)
class Answer:
    """One case's output with KV reuse, compared with that of a full prefill."""

    text: str
    same: bool  # whether the text equals that of a full prefill
    divergence: float  # of the first token
    reused: float
    recomputed: float  # repaired tokens, as a fraction of the moved and repaired tokens
    repaired_tokens: int
    reply_divergence: float = 0
    same_top_token: float = 1
    prompt_tokens: int = 1
    exact: bool = False


def source_hash(root: Path) -> str:
    """Return a hash of the source that determines an answer, in the package at `root`."""
    digest = blake2b()
    for file in sorted(root.rglob("*")):
        package = file.relative_to(root).parts[0]
        if file.suffix in SOURCE_SUFFIXES and package not in UNRELATED_PACKAGES:
            digest.update(file.read_bytes())
    return digest.hexdigest()


class Evaluator:
    """Runs cases on an engine, and saves their answers in a result cache.

    A case's own KV is never stored where a setting could reuse it, so each setting sees only the
    texts in `Case.seen`. A trace is the exception: its cases run in order, from an empty cache.
    """

    def __init__(
        self,
        engine: KVBoost,
        result_cache: ResultCache,
        report: Callable[[str], None],
        quantized: KVBoost | None = None,
    ) -> None:
        self._engine, self._result_cache, self.report = engine, result_cache, report
        self._client, self._quantized = client_of(engine), quantized
        if quantized:
            check_same_vocabulary(self._client, client_of(quantized))
        self._model_hash = _model_hash(engine)
        self._repair_hash = source_hash(Path(kvboost.__file__).parent)
        if calibration := engine.options.calibration:
            self._repair_hash += blake2b(Path(calibration).expanduser().read_bytes()).hexdigest()

    def tokenized(self, cases: Sequence[Case]) -> list[Case]:
        """Return the cases that fit the context, with token ids that every engine gets alike.

        The turns of a trace's conversation may share a repair, so they get one context.
        """
        fitting: list[Case] = []
        for case in cases:
            with suppress(ContextLengthError):
                fitting.append(replace(case, prompt=self._tokens(case)))
        numbers = conversation_numbers([self._tokens(case) for case in fitting])
        pairs = zip(fitting, numbers, strict=True)
        return [replace(x, context=number) if x.is_of_trace else x for x, number in pairs]

    def _tokens(self, case: Case) -> list[int]:
        return self._client.inputs.encoder.encode(case.prompt).tolist()  # type: ignore[no-any-return]

    def references(self, task: str, cases: Sequence[Case]) -> list[Reference]:
        """Return each case's reply from a full prefill."""
        # Prefix caching is exact, and lets the cases prefill a common prefix only once.
        with self._client.private_namespace() as tenant:
            batches = self._batches(f"{task}, full prefill", cases)
            return [x for part in batches for x in self._references(cases[part], tenant)]

    def answers(
        self, task: str, cases: Sequence[Case], references: Sequence[Reference], setting: Options
    ) -> list[Answer]:
        """Return each case's answer under `setting`, from the result cache if it is there."""
        label = f"{task}, {setting.recompute_strategy} {setting.recompute_ratio:g}"
        answers, is_trace = [], cases[0].is_of_trace
        for part in [slice(None)] if is_trace else self._batches(label, cases):
            inputs = [
                (x.seen, x.are_passages, repr(x.prompt), x.output_tokens, x.stop)
                for x in cases[part]
            ]
            key = self._model_hash, self._repair_hash, repr(setting), inputs
            if saved := self._result_cache.get(*key):
                found = [Answer(**fields) for fields in saved[0]]
            else:
                run = partial(self._trace_answers, label) if is_trace else self._answers
                found = run(cases[part], references[part], setting)
                self._result_cache.put(*key, value=[asdict(answer) for answer in found])
            answers += found
        return answers

    def quantized_agreements(
        self, task: str, cases: Sequence[Case], references: Sequence[Reference]
    ) -> list[Agreement]:
        """Return how the quantized model follows each reply with no reuse, if there is one."""
        if not self._quantized:
            return []
        client, found = client_of(self._quantized), []
        hashes = self._model_hash, _model_hash(self._quantized)
        with client.private_namespace() as tenant:
            for number, (case, full) in enumerate(zip(cases, references, strict=True), 1):
                self.report(f"{task}, quantized: case {number} of {len(cases)}")
                key = hashes, repr(case.prompt), full.tokens
                if saved := self._result_cache.get(*key):
                    found.append(Agreement(**saved[0]))
                    continue
                (logits,) = reply_logits(client, [case.prompt], [full.tokens], EXACT, [tenant])
                found.append(full.distributions.agreement(logits))
                self._result_cache.put(*key, value=asdict(found[-1]))
        return found

    def speedups(self, task: str, case: Case, settings: Sequence[Options]) -> list[float]:
        """Return each setting's TTFT speed-up over a full prefill that runs just before.

        Each request runs alone.
        """
        self.report(f"{task}: timing")
        one_token = [replace(case, output_tokens=1)]
        (full,) = self._generate(one_token, GenerationMode.BASELINE, [b""])
        tenants, speedups = self._warm([case]), []
        for setting in settings:
            fields = {"repair_options": setting, "read_only": True}
            (reused,) = self._generate(one_token, MOVED, tenants, **fields)
            speedups.append(full.ttft_ms / reused.ttft_ms)
        return speedups

    def _batches(self, label: str, cases: Sequence[Case]) -> Iterator[slice]:
        """Split cases into batches that are decoded together, with room for all in the pool."""
        room = self._engine.cache_stats()["total_slots"] // SLOTS_PER_TOKEN
        starts, used = [0], 0
        for number, case in enumerate(cases):
            length, size = len(self._tokens(case)), number - starts[-1]
            if size == BATCH_SIZE or (size and used + length > room):
                starts.append(number)
                used = 0
            used += length
        for start, end in pairwise([*starts, len(cases)]):
            self.report(f"{label}: case {start + 1} of {len(cases)}")
            yield slice(start, end)

    def _references(self, cases: Sequence[Case], tenant: Namespace) -> list[Reference]:
        keys = [(self._model_hash, "reply", repr(x.prompt), x.output_tokens, x.stop) for x in cases]
        missing = [number for number, key in enumerate(keys) if not self._result_cache.get(*key)]
        chosen, tenants = [cases[number] for number in missing], [tenant] * len(missing)
        results = self._generate(chosen, EXACT, tenants)
        prompts, replies = [case.prompt for case in chosen], [x.token_ids for x in results]
        all_logits = reply_logits(self._client, prompts, replies, EXACT, tenants)
        for number, result, logits in zip(missing, results, all_logits, strict=True):
            data = save(asdict(Distributions.of(logits)) | {"first": result.first_token_logits})
            self._result_cache.put(
                *keys[number], value=[result.output_text, result.token_ids], data=data
            )
        references = []
        for (text, tokens), data in filter(None, (self._result_cache.get(*key) for key in keys)):
            tensors = load(data)
            references.append(
                Reference(text, tokens, tensors.pop("first"), Distributions(**tensors))
            )
        return references

    def _answers(
        self, cases: Sequence[Case], references: Sequence[Reference], setting: Options
    ) -> list[Answer]:
        """Follow the full prefill's replies with reuse, and generate where greedy ones differ."""
        tenants, fields = self._warm(cases), {"repair_options": setting, "read_only": True}
        prompts, replies = [case.prompt for case in cases], [full.tokens for full in references]
        outputs = follow_replies(self._client, prompts, replies, MOVED, tenants, **fields)
        all_logits = [torch.cat([*output.unsampled_logits]) for output in outputs]
        differing = [n for n, x in enumerate(all_logits) if x.argmax(-1).tolist() != replies[n]]
        results = self._generate(
            [cases[n] for n in differing], MOVED, [tenants[n] for n in differing], **fields
        )
        texts = {n: result.output_text for n, result in zip(differing, results, strict=True)}
        return [
            _answer(texts.get(n, full.text), outputs[n].spans, outputs[n].is_exact, logits, full)
            for n, (logits, full) in enumerate(zip(all_logits, references, strict=True))
        ]

    def _trace_answers(
        self, label: str, cases: Sequence[Case], references: Sequence[Reference], setting: Options
    ) -> list[Answer]:
        """Generate and cache each reply, and then follow the full prefill's over the same KV."""
        answers, fields = [], {"repair_options": setting, "read_only": True}
        with self._client.private_namespace() as tenant:
            for number, (case, full) in enumerate(zip(cases, references, strict=True), 1):
                self.report(f"{label}: case {number} of {len(cases)}")
                (own,) = self._generate([case], MOVED, [tenant], repair_options=setting)
                (logits,) = reply_logits(
                    self._client, [case.prompt], [full.tokens], MOVED, [tenant], **fields
                )
                answers.append(_answer(own.output_text, own.spans, own.exact, logits, full))
        return answers

    def _warm(self, cases: Sequence[Case]) -> list[Namespace]:
        """Cache the cases' texts, quantized if that is enabled, and return their namespaces."""
        for case in cases:
            for text in case.seen:
                self._engine.warm(text, cache_salt=case.corpus, passage=case.are_passages)
        tenants = [namespace_of(case.corpus) for case in cases]
        with self._client.between_steps() as core:
            for tenant in set(tenants):
                core.cache.quantize(tenant)
        return tenants

    def _generate(
        self,
        cases: Sequence[Case],
        mode: GenerationMode,
        tenants: Sequence[Namespace],
        **fields: Any,
    ) -> list[GenerationResult]:
        """Run the cases as one batch. `fields` are set on each request."""
        entered = time.perf_counter()
        sequences = [
            self._client.inputs.for_generation(
                case.prompt,
                Generation(case.output_tokens, mode, stop=case.stop),
                tenant=tenant,
                is_user_request=False,
                **fields,
            )
            for case, tenant in zip(cases, tenants, strict=True)
        ]
        self._client.run(sequences)
        return [sequence.output.result(entered) for sequence in sequences]


def _answer(
    text: str, spans: Sequence[Span], is_exact: bool, logits: Tensor, full: Reference
) -> Answer:
    """Measure a case's output. `logits` are along the reply of the full prefill."""
    agreement, length = full.distributions.agreement(logits), spans[-1].end
    exact, moved, repaired = (
        sum(span.end - span.start for span in spans if span.kind is kind)
        for kind in (TokenKind.EXACT, TokenKind.MOVED, TokenKind.REPAIRED)
    )
    return Answer(
        text=text,
        same=text == full.text,
        divergence=divergence(full.first_logits, logits[0]),
        reused=(exact + moved) / length,
        recomputed=repaired / max(1, repaired + moved),
        repaired_tokens=repaired,
        reply_divergence=agreement.divergence,
        same_top_token=agreement.same_top_token,
        prompt_tokens=length,
        exact=is_exact,
    )


def _model_hash(engine: KVBoost) -> str:
    """Return a hash that identifies an engine's weights, config, dtype and kernels.

    The config is hashed too, since settings such as RoPE scaling affect only long prompts.
    """
    probe = engine.generate("The model's fingerprint", 1, GenerationMode.BASELINE)
    config = client_of(engine).runner.config.to_json_string()
    return blake2b(probe.first_token_logits.numpy().tobytes() + config.encode()).hexdigest()
