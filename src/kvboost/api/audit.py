"""Replays a user's prompts with reuse and without, to say what reuse gains and costs on them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from torch import Tensor

from kvboost.api.replay import reply_logits, run_untracked, warm_untracked
from kvboost.cache.index import Namespace
from kvboost.chat.prompts import Prompt
from kvboost.engine.client import EngineClient
from kvboost.errors import ModelError
from kvboost.options import Generation, GenerationMode, Options, RecomputeStrategy
from kvboost.reports import Audit, Comparison, QuantizedLoss, Replay
from kvboost.results import GenerationResult
from kvboost.sampling.divergence import Distributions, divergence

MAX_DIVERGENCE = 0.02  # over whole replies; about a quarter of what Q4_K_M weights lose
HIGHER_RATIOS = (0.3, 0.5)
MIN_GAIN = 1.2  # the speed-up over `prefix_cache` that is needed for moved text to be recommended


@dataclass
class Auditor:
    """Compares replays of `prompts`, each after `corpus` is warmed, with their full prefills."""

    client: EngineClient
    prompts: Sequence[list[int]]
    corpus: Sequence[Prompt]
    generation: Generation
    tolerance: float
    report: Callable[[str], object]

    def run(self, quantized: EngineClient | None) -> Audit:
        """Replay the prompts under ever safer settings, until one passes."""
        client, configured = self.client, self.client.options
        if quantized:
            check_same_vocabulary(client, quantized)
        run_untracked(client, self.prompts[0][:64], Generation(2, GenerationMode.BASELINE), b"")
        baseline = replace(self.generation, mode=GenerationMode.BASELINE)
        self._full = [run_untracked(client, x, baseline, b"") for _, x in self._each("baseline")]
        self._references: list[Distributions] = []  # from the first replay, which is exact
        lossless = self._replay(GenerationMode.PREFIX_CACHE, configured)
        if self.generation.mode is GenerationMode.PREFIX_CACHE:
            return Audit(lossless, lossless, (lossless,), self._loss_of(quantized, lossless))

        replays = [lossless, self._replay(GenerationMode.CHUNK_KV_REUSE, configured)]
        guided = replace(configured, recompute_strategy=RecomputeStrategy.AUTO)
        ratios = [configured.recompute_ratio] * (guided != configured)
        for ratio in ratios + [each for each in HIGHER_RATIOS if each > configured.recompute_ratio]:
            if replays[-1].passed:
                break
            safer = replace(guided, recompute_ratio=ratio)
            replays.append(self._replay(GenerationMode.CHUNK_KV_REUSE, safer))
        audited, last = replays[1], replays[-1]
        pays = last.passed and last.approximate and last.speedup >= MIN_GAIN * lossless.speedup
        recommended = last if pays else lossless
        return Audit(audited, recommended, tuple(replays), self._loss_of(quantized, audited))

    def _replay(self, mode: GenerationMode, options: Options) -> Replay:
        """Run all the prompts in order, starting from a cache that holds only the corpus."""
        client, moves, comparisons = self.client, mode is GenerationMode.CHUNK_KV_REUSE, []
        strategy, ratio = options.recompute_strategy, options.recompute_ratio
        setting, generation = f"{strategy} at {ratio}" if moves else mode, self.generation
        with client.private_namespace() as namespace:
            if self.corpus:
                self.report(f"{setting}: warming")
                warm_untracked(client, self.corpus, namespace)
            for number, prompt in self._each(setting):
                reused = run_untracked(
                    client, prompt, replace(generation, mode=mode), namespace, options
                )
                # The prompt now hits the very KV that it was answered from.
                logits = self._logits(client, number, mode, namespace, options)
                if len(self._references) == number:
                    self._references.append(Distributions.of(logits))
                comparisons.append(self._compare(number, reused, logits))
        unjudged = Replay(
            mode, strategy if moves else None, ratio if moves else None, tuple(comparisons), False
        )
        is_close = unjudged.reply_divergence <= MAX_DIVERGENCE
        return replace(unjudged, passed=is_close and unjudged.changed <= self.tolerance)

    def _loss_of(self, quantized: EngineClient | None, audited: Replay) -> QuantizedLoss | None:
        """Measure another copy of the model on the prompts by which `audited` is judged."""
        if not quantized:
            return None
        found, judged = [], {item.prompt for item in audited.judged()}
        with quantized.private_namespace() as namespace:
            for number in (number for number, _ in self._each("quantized") if number in judged):
                logits = self._logits(quantized, number, GenerationMode.PREFIX_CACHE, namespace)
                found.append(self._references[number].agreement(logits))
        return QuantizedLoss(
            reply_divergence=fmean(each.divergence for each in found),
            same_top_token=fmean(each.same_top_token for each in found),
            changed=fmean(each.same_top_token < 1 for each in found),
        )

    def _each(self, setting: str) -> Iterator[tuple[int, list[int]]]:
        for number, prompt in enumerate(self.prompts):
            self.report(f"{setting}: prompt {number + 1} of {len(self.prompts)}")
            yield number, prompt

    def _logits(
        self,
        client: EngineClient,
        number: int,
        mode: GenerationMode,
        namespace: Namespace,
        options: Options | None = None,
    ) -> Tensor:
        """Return the logits along the full prefill's reply. A replay's cache is left as it is."""
        prompt, reply = self.prompts[number], self._full[number].token_ids
        is_replay = client is self.client  # the quantized engine gains by caching its prefixes
        fields = {"repair_options": options, "read_only": is_replay}
        return reply_logits(client, [prompt], [reply], mode, [namespace], **fields)[0]

    def _compare(self, number: int, reused: GenerationResult, logits: Tensor) -> Comparison:
        full, agreement = self._full[number], self._references[number].agreement(logits)
        return Comparison(
            prompt=number,
            full_text=full.output_text,
            reused_text=reused.output_text,
            same=full.token_ids == reused.token_ids,
            divergence=divergence(full.first_token_logits, reused.first_token_logits),
            full_ttft_ms=full.ttft_ms,
            reused_ttft_ms=reused.ttft_ms,
            kv_reuse_ratio=reused.kv_reuse_ratio,
            exact=reused.exact,
            reply_divergence=agreement.divergence,
            same_top_token=agreement.same_top_token,
        )


def check_same_vocabulary(client: EngineClient, quantized: EngineClient) -> None:
    ours, theirs = (each.inputs.tokenizer.get_vocab() for each in (client, quantized))
    has_same_ids = all(theirs.get(token, number) == number for token, number in ours.items())
    if not has_same_ids or client.runner.vocab_size != quantized.runner.vocab_size:
        raise ModelError(
            "the quantized model has another vocabulary; give a copy of the same model"
        )
