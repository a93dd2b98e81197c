"""A draft model, which runs in a second engine core that the first one steps."""

import math
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch

from kvboost.engine.core import EngineCore
from kvboost.engine.input_processor import InputProcessor
from kvboost.engine.sequence import Sequence
from kvboost.errors import BudgetError, ModelError, OptionError, PromptError
from kvboost.model import ModelRunner, check_model, load_model, load_tokenizer, make_runner
from kvboost.options import Generation, GenerationMode, Options

INHERITED_OPTIONS = (
    "device",
    "dtype",
    "token",
    "cache_dir",
    "local_files_only",
    "trust_remote_code",
    "chunk_size",
    "max_step_tokens",
    "cuda_graphs",
    "spill_dir",
)


def draft_options(options: Options) -> Options:
    inherited = {name: getattr(options, name) for name in INHERITED_OPTIONS}
    return Options.named(inherited | {"strict": False, "speculation": "off"})


def check_draft_tokenizer(tokenizer: Any, options: Options) -> None:
    """Refuse a draft model with another vocabulary, before any weights are packed."""
    if not options.draft_model:
        return
    theirs = load_tokenizer(options.draft_model, draft_options(options))
    if theirs.get_vocab() != tokenizer.get_vocab():
        raise ModelError(
            f"the draft_model {options.draft_model} has another vocabulary, of {len(theirs):,} "
            f"tokens; give one with the {len(tokenizer):,} of the model's own tokenizer"
        )


def load_draft_runner(device: torch.device, options: Options) -> ModelRunner:
    inherited = draft_options(options)
    model = load_model(options.draft_model or "", inherited)
    check_model(model)
    runner = make_runner(model, device, inherited, consume=True)
    if not runner.batches_sequences:
        raise OptionError(
            f"the draft_model must be one that can run in batches: {runner.cannot_move_reason}"
        )
    if runner.needs_snapshots:
        raise OptionError(
            "the draft_model cannot have recurrent layers, since it would replay its text after "
            "each rejected token; choose one with attention alone"
        )
    return runner


class DraftModel:
    """Proposes tokens by greedy decoding. It has its own prefix cache, so it prefills little."""

    def __init__(self, inputs: InputProcessor, core: EngineCore, target_vocab_size: int) -> None:
        self._inputs, self._core, self._target_vocab_size = inputs, core, target_vocab_size
        self.seconds_per_token = 0.0

    def propose(
        self, limits: Mapping[Sequence, int], offer: Callable[[Sequence, int, float], bool]
    ) -> None:
        scheduler, active = self._core.scheduler, self._draft_sequences(limits)
        scheduler.add(list(active.values()))
        while active:
            self._timed_step(all(draft.output.is_prefilled for draft in active.values()))
            for target, draft in list(active.items()):
                if draft.output.error:
                    raise draft.output.error
                wants_more = True
                while wants_more and draft.output.deltas:
                    delta = draft.output.deltas.popleft()
                    probability = math.exp(delta.logprob.logprob) if delta.logprob else 0
                    is_known = delta.token < self._target_vocab_size
                    wants_more = is_known and offer(target, delta.token, probability)
                if draft.is_done or not wants_more:
                    scheduler.abort(active.pop(target))
        scheduler.process_inputs()

    def reset(self) -> None:
        self._core.scheduler.reset()

    def _timed_step(self, is_decoding: bool) -> None:
        start, mean = time.perf_counter(), self.seconds_per_token
        self._core.step()
        if is_decoding:
            seconds = time.perf_counter() - start
            self.seconds_per_token = 0.8 * mean + 0.2 * min(seconds, 2 * mean) if mean else seconds

    def _draft_sequences(self, limits: Mapping[Sequence, int]) -> dict[Sequence, Sequence]:
        """Map each target sequence to a draft sequence that continues it."""
        drafts = {}
        for target, limit in limits.items():
            request = target.request
            generation = Generation(limit, GenerationMode.PREFIX_CACHE, logprobs=0)
            # A request that caches nothing must not share KV through the draft model either.
            tenant = request.tenant if request.writes_cache else b"alone:%d" % request.id
            with suppress(PromptError, BudgetError):  # the draft's context or pool is too small
                drafts[target] = self._inputs.for_generation(
                    target.tokens, generation, tenant=tenant
                )
        return drafts
