"""Makes requests, and drives the loop for the threads that wait on them."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, cast

from kvboost.arrays import Ints
from kvboost.checks import shown
from kvboost.decode import Grammars, Piece, Reply
from kvboost.engine.cache import Cache
from kvboost.engine.idle import IdleWork, exiting
from kvboost.engine.loop import Loop
from kvboost.engine.pump import Pump
from kvboost.engine.request import Request, adapter_prefix
from kvboost.engine.speculation import Drafter
from kvboost.engine.terms import Terms
from kvboost.engine.turns import Turns
from kvboost.errors import BudgetError, ClosedError, ContextLengthError, OptionError, PromptError
from kvboost.index import Cutter, Namespace
from kvboost.kv import Codec
from kvboost.kv.device_codec import DeviceCodec
from kvboost.model import Adapter, Runner
from kvboost.options import Generation, GenerationMode, Options
from kvboost.store import PRIVATE, open_store
from kvboost.text import Prompt, PromptEncoder, ReplyText, ends_sentence, spelling

if TYPE_CHECKING:
    from kvboost.kernels.gpu import Triton

OnToken = Callable[[int], object]


class Driver:
    def __init__(
        self,
        runner: Runner,
        tokenizer: Any,
        ends: Iterable[int],
        options: Options,
        identity: bytes,
        drafter: Drafter | None = None,
    ) -> None:
        self.options = options
        self.tokenizer = tokenizer
        self.encoder = PromptEncoder(tokenizer, runner.vocabulary, runner.context)
        self._context, self._vocabulary = runner.context, runner.vocabulary
        self._end_tokens = frozenset(ends)
        added = tokenizer.added_tokens_decoder.items()
        self._special_tokens = {token.content: n for n, token in added if token.special}

        sentences = partial(ends_sentence, tokenizer)
        cutter = Cutter(options.chunk_size, options.chunk_strategy, sentences)
        pool = runner.open_pool(options.max_cache_bytes or 0, options)
        codec = Codec(*(coding := (runner.shape, options.kv_cache_bits, runner.frequencies())))
        if runner.kernels.name == "triton" and pool.kv.device.type == runner.device.type:
            codec = DeviceCodec(*coding, cast("Triton", runner.kernels), runner.device)
        tiers = open_store(options, pool, codec, identity)
        cache = Cache(pool, tiers, cutter, options, runner.takes_snapshots)
        spelled = lru_cache(None)(partial(spelling, tokenizer))
        self._open_loop: Loop | None = Loop(
            runner, cache, options, spelled, self._end_tokens, drafter
        )
        self.adapters: dict[str, Adapter] = {}
        self._turns = Turns()
        self._idle = IdleWork(options, self._reply, self._run_in_background)
        self.grammars = Grammars(tokenizer, runner.vocabulary)
        self.pump = Pump(self._step_once, self._idle.after)

    @property
    def loop(self) -> Loop:
        if (loop := self._open_loop) is None:
            raise ClosedError("the engine is closed; make a new one")
        return loop

    @property
    def is_alive(self) -> bool:
        loop = self._open_loop
        return not self.pump.death and (not loop or loop.runner.is_alive)

    def request(
        self, prompt: Prompt, generation: Generation, kind: type[Reply] = Reply, **fields: Any
    ) -> Request:
        """A checked request for a reply. `fields` are the request's own."""
        tokens, mode = self.encoder.encode(prompt), generation.mode
        if mode is GenerationMode.CHUNK_KV_REUSE and self.loop.runner.why_fixed:
            mode = GenerationMode.PREFIX_CACHE
        tenant = fields.pop("namespace", namespace_of(generation.cache_salt))
        reply, adapter = self._reply(tokens, generation, kind), self._adapter(generation.adapter)
        return self.affordable(Request(tokens, tenant, mode, reply, adapter=adapter, **fields))

    def requests(self, prompts: Iterable[Prompt], generation: Generation) -> list[Request]:
        if isinstance(prompts, str | Mapping) or not hasattr(prompts, "__iter__"):
            raise PromptError(f"expected a list of prompts, not {type(prompts).__name__}")
        requests = []
        for number, prompt in enumerate(prompts):
            try:
                requests.append(self.request(prompt, generation))
            except (PromptError, BudgetError) as error:
                raise type(error)(f"prompts[{number}]: {error}") from None
        return requests

    def affordable(self, request: Request) -> Request:
        pool = self.loop.cache.pool
        if request.least_slots > pool.slots.total:
            raise BudgetError(
                f"the prompt and its reply may take {request.least_slots:,} tokens of KV, but the "
                f"cache holds {pool.slots.total:,}; ask for fewer, or raise max_cache_bytes to at "
                f"least {request.least_slots * pool.shape.bytes}"
            )
        return request

    def warming(self, text: Prompt, offset: int, terms: Terms, generation: Generation) -> Request:
        """A checked request that only reads. Of `generation`, the salt and the adapter count."""
        if offset and (why := self.loop.runner.why_fixed):
            raise OptionError(f"position_offset must be 0: text cannot be moved, as {why}")
        tokens = self.encoder.encode(text, for_reply=False)
        if offset + len(tokens) > self._context:
            raise ContextLengthError(
                f"{len(tokens):,} tokens at position_offset {offset:,} end past the model's "
                f"context of {self._context:,}"
            )
        tenant, adapter = namespace_of(generation.cache_salt), self._adapter(generation.adapter)
        mode = GenerationMode.PREFIX_CACHE
        request = Request(tokens, tenant, mode, None, offset, adapter, counted=False)
        request.terms = None if terms == Terms() else terms
        return self.affordable(request)

    def finish(self, requests: Sequence[Request]) -> None:
        deque(self.follow(requests), maxlen=0)

    def follow(
        self, requests: Sequence[Request], on_token: OnToken | None = None
    ) -> Generator[Piece, None, None]:
        """Submit the requests and give out their pieces. However it is left, none runs on."""
        try:
            self.loop.arriving.extend(requests)
            for request in requests:
                while piece := self.next_piece(request):
                    if on_token:
                        on_token(piece.token)
                    yield piece
        finally:
            self.leave(requests)

    def leave(self, requests: Sequence[Request]) -> None:
        for request in requests:
            request.cancelled = True
        for request in requests:
            self._idle.after(request)

    def set_adapter(self, name: str, adapter: Adapter | None) -> None:
        """Requests that have the old one finish with it. Its KV leaves the pool."""
        with self.alone() as loop:
            old, others = (
                self.adapters.get(name),
                {k: x for k, x in self.adapters.items() if k != name},
            )
            self.adapters = others | ({name: adapter} if adapter else {})
            if old and all(old.identity != each.identity for each in self.adapters.values()):
                loop.cache.clear(adapter_prefix(old))

    def submit(self, request: Request) -> None:
        """For a caller that does not wait in a thread, and hears of it through `notify`."""
        self.pump.follow(request, self.loop.arriving.append)

    @contextmanager
    def alone(self) -> Iterator[Loop]:
        with self._turns.between_steps():
            self.loop.tidy()
            yield self.loop

    @contextmanager
    def private_namespace(self) -> Iterator[Namespace]:
        """For experiments. No request can name it, and it is emptied afterwards."""
        namespace = PRIVATE + os.urandom(16)
        try:
            yield namespace
        finally:
            with self.alone() as loop:
                loop.cache.clear(namespace)

    def stats(self) -> dict[str, Any]:
        with self.alone() as loop:
            return loop.stats() | self._idle.stats()

    def reset(self) -> None:
        with self.alone() as loop:
            self._idle.reset()
            loop.reset()

    def close(self) -> None:
        with self._turns.between_steps():
            self._idle.reset()
            self.adapters = {}
            loop, self._open_loop = self._open_loop, None
        if loop:
            loop.cache.tiers.close()
            loop.runner.close()

    def _adapter(self, name: str | None) -> Adapter | None:
        adapters = self.adapters
        if name is not None and name not in adapters:
            raise OptionError(f"no adapter {shown(name)} is loaded; call load_adapter first")
        return None if name is None else adapters[name]

    def _reply(self, tokens: Ints, generation: Generation, kind: type[Reply] = Reply) -> Reply:
        text = ReplyText(self.tokenizer, tokens[-8:].tolist(), generation.stop)
        limit = min(generation.max_new_tokens, self._context - len(tokens) + 1)
        # A special token leaves no text for a stop string to match.
        ends = {self._special_tokens[s] for s in generation.stop if s in self._special_tokens}
        ends.update(() if generation.ignore_eos else self._end_tokens)
        if outside := [token for token, _ in generation.logit_bias if token >= self._vocabulary]:
            raise OptionError(
                f"logit_bias has the id {shown(outside[0])}, which is outside the model's "
                f"vocabulary, 0 to {self._vocabulary - 1}"
            )
        grammar = self.grammars.of(schema) if (schema := generation.json_schema) else None
        return kind(generation, text, ends, limit, grammar)

    def _step_once(self) -> None:
        with self._turns.between_steps():
            self.loop.step()

    def next_piece(self, request: Request) -> Piece | None:
        self._turns.step_until(lambda: request.pieces or request.over, lambda: self.loop.step())
        if request.error:
            raise request.error
        return request.pieces.popleft() if request.pieces else None

    def _run_in_background(self, request: Request, wanted: Callable[[], bool]) -> None:
        with self.alone() as loop:
            if not wanted():  # the cache was reset meanwhile
                return
            loop.arriving.append(request)
        self._turns.step_until(lambda: request.over or exiting(), lambda: self.loop.step())


def namespace_of(salt: str | None) -> Namespace:
    return b"" if salt is None else b"salt:" + salt.encode(errors="surrogatepass")
