"""Turns what callers ask for into requests, or refuses it before any work is done."""

from collections.abc import Iterable, Mapping
from typing import Any

from kvboost.arrays import Ints
from kvboost.cache.index import Namespace
from kvboost.cache.retention import Retention
from kvboost.chat.prompts import Prompt, PromptEncoder
from kvboost.checks import shown
from kvboost.engine.outputs import Reply
from kvboost.engine.request import Request
from kvboost.errors import BudgetError, ContextLengthError, OptionError, PromptError
from kvboost.model import Adapter, ModelRunner
from kvboost.options import Generation, GenerationMode
from kvboost.sampling.detokenizer import Detokenizer
from kvboost.sampling.grammar import Grammars


class InputProcessor:
    """It knows the sizes of the model and the pool, but holds neither. Any thread may call it."""

    def __init__(
        self, runner: ModelRunner, tokenizer: Any, ends: Iterable[int], slots: int
    ) -> None:
        self.tokenizer = tokenizer
        self.encoder = PromptEncoder(tokenizer, runner.vocab_size, runner.context_length)
        self.grammars = Grammars(tokenizer, runner.vocab_size)
        self.adapters: Mapping[str, Adapter] = {}  # replaced whole, never changed
        self._context, self._vocab_size = runner.context_length, runner.vocab_size
        self._cannot_move_reason = runner.cannot_move_reason
        self._slots, self._token_bytes = slots, runner.cache_spec.bytes_per_token
        self._end_tokens = frozenset(ends)
        added = tokenizer.added_tokens_decoder.items()
        self._special_tokens = {token.content: n for n, token in added if token.special}

    def request(
        self,
        prompt: Prompt,
        generation: Generation,
        kind: type[Reply] = Reply,
        *,
        namespace: Namespace | None = None,
        **fields: Any,
    ) -> Request:
        """For a reply. `namespace` takes the place of the salt's; `fields` are the request's."""
        tokens, mode = self.encoder.encode(prompt), generation.mode
        if mode is GenerationMode.CHUNK_KV_REUSE and self._cannot_move_reason:
            mode = GenerationMode.PREFIX_CACHE
        tenant = namespace_of(generation.cache_salt) if namespace is None else namespace
        reply, adapter = self.reply(tokens, generation, kind), self._adapter(generation.adapter)
        return self._affordable(Request(tokens, tenant, mode, reply, adapter=adapter, **fields))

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

    def warming(
        self, text: Prompt, offset: int, terms: Retention, generation: Generation
    ) -> Request:
        """One that only reads. Of `generation`, the salt and the adapter count."""
        if offset and self._cannot_move_reason:
            raise OptionError(
                f"position_offset must be 0: text cannot be moved, as {self._cannot_move_reason}"
            )
        tokens = self.encoder.encode(text, for_reply=False)
        if offset + len(tokens) > self._context:
            raise ContextLengthError(
                f"{len(tokens):,} tokens at position_offset {offset:,} end past the model's "
                f"context of {self._context:,}"
            )
        request = Request(
            tokens,
            namespace_of(generation.cache_salt),
            GenerationMode.PREFIX_CACHE,
            reply=None,
            offset=offset,
            adapter=self._adapter(generation.adapter),
            terms=None if terms == Retention() else terms,
            counted=False,
        )
        return self._affordable(request)

    def reply(self, tokens: Ints, generation: Generation, kind: type[Reply] = Reply) -> Reply:
        text = Detokenizer(self.tokenizer, tokens[-8:].tolist(), generation.stop)
        limit = min(generation.max_new_tokens, self._context - len(tokens) + 1)
        # A special token leaves no text for a stop string to match.
        ends = {self._special_tokens[s] for s in generation.stop if s in self._special_tokens}
        ends.update(() if generation.ignore_eos else self._end_tokens)
        if outside := [token for token, _ in generation.logit_bias if token >= self._vocab_size]:
            raise OptionError(
                f"logit_bias has the id {shown(outside[0])}, which is outside the model's "
                f"vocabulary, 0 to {self._vocab_size - 1}"
            )
        grammar = self.grammars.of(schema) if (schema := generation.json_schema) else None
        return kind(generation, text, ends, limit, grammar)

    def _affordable(self, request: Request) -> Request:
        if request.least_slots > self._slots:
            raise BudgetError(
                f"the prompt and its reply may take {request.least_slots:,} tokens of KV, but the "
                f"cache holds {self._slots:,}; ask for fewer, or raise max_cache_bytes to at "
                f"least {request.least_slots * self._token_bytes}"
            )
        return request

    def _adapter(self, name: str | None) -> Adapter | None:
        adapters = self.adapters
        if name is not None and name not in adapters:
            raise OptionError(f"no adapter {shown(name)} is loaded; call load_adapter first")
        return None if name is None else adapters[name]


def namespace_of(salt: str | None) -> Namespace:
    return b"" if salt is None else b"salt:" + salt.encode(errors="surrogatepass")
