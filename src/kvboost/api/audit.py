"""Replays a user's prompts with reuse and without, to say what reuse gains and costs on them."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from kvboost.cache.index import Namespace
from kvboost.engine.client import EngineClient
from kvboost.options import Generation, GenerationMode, Options, RecomputeStrategy
from kvboost.reports import Audit, Comparison, Replay
from kvboost.results import GenerationResult
from kvboost.sampling.divergence import divergence

MAX_DIVERGENCE = 0.05  # mean first-token KL, which shows harm before many outputs change
HIGHER_RATIOS = (0.3, 0.5)
MIN_GAIN = 1.2  # the speed-up over `prefix_cache` that is needed for moved text to be recommended


def audit(
    client: EngineClient,
    prompts: Sequence[list[int]],
    generation: Generation,
    tolerance: float,
    report: Callable[[str], object],
) -> Audit:
    """Replay the prompts under ever safer settings, until one passes."""

    def answers(mode: GenerationMode, options: Options) -> list[GenerationResult]:
        """Run all the prompts in order, starting from an empty cache."""
        with client.private_namespace() as namespace:
            results = []
            for number, prompt in enumerate(prompts, 1):
                report(f"{_setting(mode, options)}: prompt {number} of {len(prompts)}")
                results.append(
                    run_untracked(
                        client, prompt, replace(generation, mode=mode), namespace, options
                    )
                )
            return results

    def replay(mode: GenerationMode, options: Options) -> Replay:
        pairs = enumerate(zip(full, answers(mode, options), strict=True))
        comparisons = tuple(_compare(number, *pair) for number, pair in pairs)
        moves = mode is GenerationMode.CHUNK_KV_REUSE
        unjudged = Replay(
            mode,
            options.recompute_strategy if moves else None,
            options.recompute_ratio if moves else None,
            comparisons,
            passed=False,
        )
        return replace(
            unjudged, passed=unjudged.changed <= tolerance and unjudged.divergence <= MAX_DIVERGENCE
        )

    configured = client.options
    warm_up = client.inputs.for_generation(prompts[0][:64], Generation(2, GenerationMode.BASELINE))
    client.run([warm_up])
    full = answers(GenerationMode.BASELINE, configured)
    lossless = replay(GenerationMode.PREFIX_CACHE, configured)
    if generation.mode is GenerationMode.PREFIX_CACHE:
        return Audit(lossless, lossless, (lossless,))

    replays = [lossless, replay(GenerationMode.CHUNK_KV_REUSE, configured)]
    guided = replace(configured, recompute_strategy=RecomputeStrategy.AUTO)
    ratios = [configured.recompute_ratio] * (guided != configured)
    for ratio in ratios + [each for each in HIGHER_RATIOS if each > configured.recompute_ratio]:
        if replays[-1].passed:
            break
        replays.append(
            replay(GenerationMode.CHUNK_KV_REUSE, replace(guided, recompute_ratio=ratio))
        )
    last = replays[-1]
    pays = last.passed and last.approximate and last.speedup >= MIN_GAIN * lossless.speedup
    return Audit(replays[1], last if pays else lossless, tuple(replays))


def run_untracked(
    client: EngineClient,
    prompt: list[int],
    generation: Generation,
    namespace: Namespace,
    options: Options | None = None,
) -> GenerationResult:
    """Run one request that counts in no statistics, and is neither healed nor audited."""
    entered = time.perf_counter()
    sequence = client.inputs.for_generation(
        prompt, generation, tenant=namespace, repair_options=options, is_user_request=False
    )
    client.run([sequence])
    return sequence.output.result(entered)


def _compare(number: int, full: GenerationResult, reused: GenerationResult) -> Comparison:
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
    )


def _setting(mode: GenerationMode, options: Options) -> str:
    if mode is not GenerationMode.CHUNK_KV_REUSE:
        return mode
    return f"{options.recompute_strategy} at {options.recompute_ratio}"
