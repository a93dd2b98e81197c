"""A draft model is a second engine, whose replies are the first one's guesses."""

import math
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch

from kvboost.engine.core import EngineCore
from kvboost.engine.input_processor import InputProcessor
from kvboost.engine.request import Request
from kvboost.engine.sequence import Sequence
from kvboost.errors import BudgetError, ModelError, OptionError, PromptError
from kvboost.model import ModelRunner, check_model, load_model, load_tokenizer, make_runner
from kvboost.options import Generation, GenerationMode, Options

OWN = "device", "dtype", "token", "trust_remote_code", "chunk_size", "max_step_tokens", "spill_dir"


def check_draft(tokenizer: Any, options: Options) -> None:
    """Before any weights are packed."""
    if not options.draft_model:
        return
    theirs = load_tokenizer(options.draft_model, draft_options(options))
    if theirs.get_vocab() != tokenizer.get_vocab():
        raise ModelError(
            f"the draft_model {options.draft_model} has another vocabulary, of {len(theirs):,} "
            f"tokens; give one with the {len(tokenizer):,} of the model's own tokenizer"
        )


def load_draft(device: torch.device, options: Options) -> ModelRunner:
    own = draft_options(options)
    model = load_model(options.draft_model or "", own)
    check_model(model)
    runner = make_runner(model, device, own, consume=True)
    if not runner.batches_sequences:
        raise OptionError(
            f"the draft_model must be one that shares passes: {runner.cannot_move_reason}"
        )
    return runner


class DraftModel:
    """It has a cache of its own, so it too reads only what is new."""

    def __init__(self, inputs: InputProcessor, loop: EngineCore, vocab_size: int) -> None:
        """`vocab_size` is the main model's."""
        self._inputs, self._loop, self._vocab_size = inputs, loop, vocab_size
        self.seconds = 0.0

    def draft(
        self, limits: Mapping[Sequence, int], heard: Callable[[Sequence, int, float], bool]
    ) -> None:
        requests = self._requests(limits)
        self._loop.arriving.extend(requests.values())
        while not all(each.over or each.cancelled for each in requests.values()):
            start, reading = time.perf_counter(), any(not x.spans for x in requests.values())
            self._loop.step()
            if not reading:
                took = time.perf_counter() - start
                self.seconds = 0.8 * self.seconds + 0.2 * min(took, 2 * self.seconds) or took
            for sequence, request in requests.items():
                if request.error:
                    raise request.error
                while request.pieces and not request.cancelled:
                    piece = request.pieces.popleft()
                    probability = math.exp(piece.logprob.logprob) if piece.logprob else 0
                    known = piece.token < self._vocab_size
                    request.cancelled = not (known and heard(sequence, piece.token, probability))
        self._loop.tidy()

    def reset(self) -> None:
        self._loop.reset()

    def _requests(self, limits: Mapping[Sequence, int]) -> dict[Sequence, Request]:
        requests = {}
        for sequence, limit in limits.items():
            generation = Generation(limit, GenerationMode.PREFIX_CACHE, logprobs=0)
            tokens, asked = sequence.tokens, sequence.request
            # One that shares nothing gets a namespace of its own.
            own = asked.tenant if asked.stores else b"alone:%r" % asked.arrived
            with suppress(PromptError, BudgetError):  # its context is shorter, or its pool is full
                requests[sequence] = self._inputs.request(tokens, generation, namespace=own)
        return requests


def draft_options(options: Options) -> Options:
    own = {name: getattr(options, name) for name in OWN}
    return Options.named(own | {"strict": False, "speculation": "off"})
