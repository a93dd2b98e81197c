"""The engine as its users see it."""

import os
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Self

from transformers import PreTrainedTokenizerBase

from kvboost import checks
from kvboost.decode import Piece, Reply
from kvboost.engine.cache import Cache
from kvboost.engine.loop import Loop
from kvboost.engine.request import Request
from kvboost.engine.stream import Stream
from kvboost.engine.turns import Turns
from kvboost.errors import (
    BudgetError,
    ClosedError,
    ContextLengthError,
    ModelError,
    OptionError,
    PromptError,
)
from kvboost.kv import Pool, default_budget
from kvboost.model import Runner, best_device, check_model, load_pretrained
from kvboost.options import DEFAULT_MODEL, Generation, GenerationMode, Options
from kvboost.results import GenerationResult
from kvboost.text import Prompt, PromptEncoder, ReplyText

OnToken = Callable[[int], object]

_CHECK_TEXT = (
    "A lighthouse keeper noted the wind, the tide and each passing ship in a log. "
    "On the ninth night a fog came in, and she wrote that"
)


class KVBoost:
    """Generates text with a `transformers` model, and does not read again what it has read.

    A prompt is a string, a list of token ids or a list of chat messages. Methods may be called
    from any thread, and concurrent calls share forward passes.
    """

    def __init__(self, model: Any, tokenizer: PreTrainedTokenizerBase, **options: Any) -> None:
        """Serve a loaded model, on its own device. It keeps working for its owner."""
        self.options = Options.resolve(options)
        check_model(model)
        if not isinstance(tokenizer, PreTrainedTokenizerBase):
            raise ModelError(f"expected the model's tokenizer, not {type(tokenizer).__name__}")
        self.tokenizer = tokenizer
        self.device = best_device(self.options.device or str(model.device))
        runner = Runner(model, self.device, self.options.dtype)
        self.kernels = runner.kernels.name
        self.context_length = runner.context

        ends = model.generation_config.eos_token_id
        ends = tokenizer.eos_token_id if ends is None else ends
        self._end_tokens = frozenset(ends if isinstance(ends, list | tuple) else [ends])
        added = tokenizer.added_tokens_decoder.items()
        self._special_tokens = {token.content: n for n, token in added if token.special}
        self._encoder = PromptEncoder(tokenizer, runner.vocabulary, runner.context)
        budget = self.options.max_cache_bytes or default_budget(self.device)
        cache = Cache(Pool(runner.shape, budget, self.device), self.options)
        self._open_loop: Loop | None = Loop(runner, cache, self.options)
        self._turns = Turns()

    @classmethod
    def from_pretrained(
        cls, model_name: str | os.PathLike[str] = DEFAULT_MODEL, **options: Any
    ) -> Self:
        """Serve a model from the hub or from a folder, on the best device present."""
        resolved = Options.resolve(options)
        device = best_device(resolved.device)
        model, tokenizer = load_pretrained(model_name, resolved)
        return cls(model, tokenizer, **(options | {"device": device}))

    def warm(self, text: Prompt, position_offset: int = 0, *, cache_salt: str | None = None) -> int:
        """Read `text` exactly and cache it. Returns the number of new chunks.

        Above 0, `position_offset` reads it as if it began there, to serve only as moved text.
        """
        offset = checks.checked("position_offset", position_offset, checks.whole(0))
        namespace = _namespace(Generation(cache_salt=cache_salt))
        tokens = self._encoder.encode(text, for_reply=False)
        if offset + len(tokens) > self.context_length:
            raise ContextLengthError(
                f"{len(tokens):,} tokens at position_offset {offset:,} end past the model's "
                f"context of {self.context_length:,}"
            )
        mode = GenerationMode.PREFIX_CACHE
        request = Request(tokens, namespace, mode, None, offset, counted=False)
        self._finish([self._affordable(request)])
        return request.chunks_stored

    def generate(
        self,
        prompt: Prompt,
        max_new_tokens: int = 64,
        mode: GenerationMode | str = GenerationMode.CHUNK_KV_REUSE,
        temperature: float = 1.0,
        do_sample: bool = False,
        *,
        on_token: OnToken | None = None,
        **keywords: Any,
    ) -> GenerationResult:
        """Continue `prompt`. `on_token` is called with each token's id, in the caller's thread.

        Keywords: `top_p`, `top_k`, `min_p`, `repetition_penalty`, `seed`, `stop`, `ignore_eos`
        and `cache_salt`.
        """
        arguments = prompt, max_new_tokens, mode, temperature, do_sample
        with self.stream(*arguments, on_token=on_token, **keywords) as stream:
            deque(stream, maxlen=0)
            return stream.result

    def stream(
        self,
        prompt: Prompt,
        max_new_tokens: int = 64,
        mode: GenerationMode | str = GenerationMode.CHUNK_KV_REUSE,
        temperature: float = 1.0,
        do_sample: bool = False,
        *,
        on_token: OnToken | None = None,
        **keywords: Any,
    ) -> Stream:
        """As `generate`, giving pieces of text as they come. Bad input is refused at once."""
        entered = time.perf_counter()
        if on_token is not None and not callable(on_token):
            raise OptionError(f"on_token must be a function, not {type(on_token).__name__}")
        generation = _generation(max_new_tokens, mode, temperature, do_sample, keywords)
        request = self._request(prompt, generation)
        return Stream(self._follow([request], on_token), partial(request.result, entered))

    def generate_batch(
        self,
        prompts: Sequence[Prompt],
        max_new_tokens: int = 64,
        mode: GenerationMode | str = GenerationMode.CHUNK_KV_REUSE,
        temperature: float = 1.0,
        do_sample: bool = False,
        **keywords: Any,
    ) -> list[GenerationResult]:
        """As `generate` for each prompt, without `on_token`. A shared prefix is computed once."""
        entered = time.perf_counter()
        generation = _generation(max_new_tokens, mode, temperature, do_sample, keywords)
        if isinstance(prompts, str | Mapping) or not hasattr(prompts, "__iter__"):
            raise PromptError(f"expected a list of prompts, not {type(prompts).__name__}")
        requests = []
        for number, prompt in enumerate(prompts):
            try:
                requests.append(self._request(prompt, generation))
            except (PromptError, BudgetError) as error:
                raise type(error)(f"prompts[{number}]: {error}") from None
        self._finish(requests)
        return [request.result(entered) for request in requests]

    def verify_correctness(self, max_new_tokens: int = 32) -> bool:
        """Whether a greedy answer from a cached prefix equals the one with no cache."""
        entered = time.perf_counter()
        generation = Generation(max_new_tokens, ignore_eos=True)
        prompt = self._encoder.encode(_CHECK_TEXT)
        private = b"verify:" + os.urandom(16)
        warm = Request(prompt[:-2], private, GenerationMode.PREFIX_CACHE, None, counted=False)
        uncached, cached = (
            replace(
                self._request(prompt.tolist(), replace(generation, mode=mode)),
                namespace=private,
                counted=False,
            )
            for mode in (GenerationMode.BASELINE, GenerationMode.CHUNK_KV_REUSE)
        )
        try:
            for request in (uncached, warm, cached):
                self._finish([request])
        finally:
            with self._alone() as loop:
                loop.cache.clear(private)
        result = cached.result(entered)
        return result.cached_tokens > 0 and result.token_ids == uncached.result(entered).token_ids

    def cache_stats(self) -> dict[str, Any]:
        """What the cache holds, and how requests have fared since it was last reset."""
        with self._alone() as loop:
            return loop.cache.stats()

    def reset_cache(self) -> None:
        """Empty the cache and zero its counts. Running requests go on."""
        with self._alone() as loop:
            loop.cache.clear()

    def close(self) -> None:
        """Free the weights and the cache. Running and later calls raise `ClosedError`."""
        with self._turns.between_steps():
            self._open_loop = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _loop(self) -> Loop:
        if (loop := self._open_loop) is None:
            raise ClosedError("the engine is closed; make a new one")
        return loop

    @contextmanager
    def _alone(self) -> Iterator[Loop]:
        with self._turns.between_steps():
            self._loop.tidy()
            yield self._loop

    def _request(self, prompt: Prompt, generation: Generation) -> Request:
        tokens = self._encoder.encode(prompt)
        text = ReplyText(self.tokenizer, tokens[-8:].tolist(), generation.stop)
        limit = min(generation.max_new_tokens, self.context_length - len(tokens) + 1)
        # A special token leaves no text for a stop string to match.
        ends = {self._special_tokens[s] for s in generation.stop if s in self._special_tokens}
        ends.update(() if generation.ignore_eos else self._end_tokens)
        reply = Reply(generation, text, ends, limit)
        return self._affordable(Request(tokens, _namespace(generation), generation.mode, reply))

    def _affordable(self, request: Request) -> Request:
        pool = self._loop.cache.pool
        if request.most_slots > pool.slots.total:
            raise BudgetError(
                f"the prompt and its reply may take {request.most_slots:,} tokens of KV, but the "
                f"cache holds {pool.slots.total:,}; ask for fewer, or raise max_cache_bytes to at "
                f"least {request.most_slots * pool.shape.bytes}"
            )
        return request

    def _finish(self, requests: Sequence[Request]) -> None:
        deque(self._follow(requests), maxlen=0)

    def _follow(
        self, requests: Sequence[Request], on_token: OnToken | None = None
    ) -> Generator[Piece, None, None]:
        """Submit the requests and give out their pieces. However it is left, none runs on."""
        try:
            self._loop.arriving.extend(requests)
            for request in requests:
                while piece := self._next_piece(request):
                    if on_token:
                        on_token(piece.token)
                    yield piece
        finally:
            for request in requests:
                request.cancelled = True

    def _next_piece(self, request: Request) -> Piece | None:
        self._turns.step_until(lambda: request.pieces or request.over, lambda: self._loop.step())
        if request.error:
            raise request.error
        return request.pieces.popleft() if request.pieces else None


def _generation(
    max_new_tokens: int, mode: str, temperature: float, do_sample: bool, keywords: dict[str, Any]
) -> Generation:
    named = {"max_new_tokens": max_new_tokens, "mode": mode, "temperature": temperature}
    return Generation.named(named | {"do_sample": do_sample} | keywords)


def _namespace(generation: Generation) -> bytes:
    salt = generation.cache_salt
    return b"" if salt is None else b"salt:" + salt.encode(errors="surrogatepass")
