"""Validates and tokenizes what callers ask for, so that bad input is refused before any work."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from kvboost.cache.index import SHARED, Namespace
from kvboost.cache.retention import Retention
from kvboost.cache.storage import KVStorage
from kvboost.chat.prompts import Prompt, PromptEncoder, with_chat_options
from kvboost.checks import shown
from kvboost.engine.outputs import OutputState
from kvboost.engine.request import Request, Task
from kvboost.engine.sequence import Sequence
from kvboost.errors import BudgetError, ContextLengthError, OptionError, PromptError
from kvboost.model import Adapter, ModelRunner
from kvboost.options import Generation, GenerationMode, Options
from kvboost.sampling.grammar import GrammarCompiler


class InputProcessor:
    """Builds sequences that are ready to submit. Any thread may call it.

    It knows the sizes of the model and the pool but holds neither, so closing an engine frees them.
    """

    def __init__(
        self,
        runner: ModelRunner,
        tokenizer: Any,
        end_tokens: Iterable[int],
        pool: KVStorage,
        options: Options,
    ) -> None:
        self.tokenizer = tokenizer
        self.context_length = options.max_model_len or runner.context_length
        if self.context_length > runner.context_length:
            raise OptionError(
                f"max_model_len must be at most the model's context of {runner.context_length:,} "
                f"tokens, not {self.context_length:,}"
            )
        self.encoder = PromptEncoder(
            tokenizer,
            runner.vocab_size,
            self.context_length,
            escapes=not options.special_tokens_in_messages,
        )
        self.grammars = GrammarCompiler(tokenizer, runner.vocab_size)
        self.adapters: Mapping[str, Adapter] = {}  # replaced as a whole, never changed in place
        self._vocab_size = runner.vocab_size
        self._cannot_move_reason, self._rope_scaling = runner.cannot_move_reason, runner.scaling
        self._num_slots, self._cache_spec = pool.num_slots, runner.cache_spec
        self._window_costs = pool.windows.costs if pool.windows else None
        self._end_tokens = frozenset(end_tokens)
        added = tokenizer.added_tokens_decoder.items()
        self._special_tokens = {token.content: number for number, token in added if token.special}

    def for_generation(
        self,
        prompt: Prompt,
        generation: Generation,
        task: Task = Task.GENERATE,
        *,
        tenant: Namespace | None = None,
        **fields: Any,
    ) -> Sequence:
        """Build a sequence that continues `prompt`. `fields` are more fields of `Request`."""
        encoded = self.encoder.prepare(prompt, salt=generation.cache_salt)
        tokens, reply, mode = encoded.tokens, encoded.reply, generation.mode
        if mode is GenerationMode.CHUNK_KV_REUSE and self._cannot_move_reason:
            mode = GenerationMode.PREFIX_CACHE
        self._check_logit_bias(generation)
        end_tokens = self._end_tokens_of(generation, encoded.end_tokens)
        if reply and generation.constraints:
            reply = replace(reply, has_constraint=True)
        request = Request(
            tokens,
            task,
            generation,
            mode,
            tenant=namespace_of(generation.cache_salt) if tenant is None else tenant,
            max_tokens=min(generation.max_new_tokens, self.context_length - len(tokens) + 1),
            end_tokens=end_tokens,
            grammar=self.grammars.for_output(generation, reply, end_tokens),
            reply=reply,
            validators=self.grammars.validators(reply, generation.cache_salt) if reply else {},
            adapter=self._adapter(generation.adapter),
            **fields,
        )
        return self.for_request(request)

    def for_batch(
        self, prompts: Iterable[Prompt], generation: Generation, chat_options: Iterable[Any] = ()
    ) -> list[Sequence]:
        if isinstance(prompts, str | Mapping) or not hasattr(prompts, "__iter__"):
            raise PromptError(f"expected a list of prompts, not {type(prompts).__name__}")
        sequences = []
        for number, prompt in enumerate(prompts):
            try:
                prompt = with_chat_options(prompt, *chat_options)
                sequences.append(self.for_generation(prompt, generation))
            except (PromptError, BudgetError) as error:
                raise type(error)(f"prompts[{number}]: {error}") from None
        return sequences

    def for_dry_run(self, prompt: Prompt, generation: Generation, owner: str = "") -> Sequence:
        """Build a sequence that only finds out what `generate` would reuse."""
        return self.for_generation(
            prompt, generation, Task.DRY_RUN, owner=owner, is_user_request=False
        )

    def for_teacher_forcing(
        self,
        prompt: Prompt,
        output: Iterable[int],
        mode: GenerationMode,
        tenant: Namespace,
        **fields: Any,
    ) -> Sequence:
        """Build a sequence that gives the logits after `prompt` and each token of `output`."""
        fields |= {"forced_tokens": (forced := tuple(output)), "is_user_request": False}
        generation = Generation(len(forced) + 1, mode)
        return self.for_generation(prompt, generation, Task.TEACHER_FORCED, tenant=tenant, **fields)

    def for_prefill(
        self,
        text: Prompt,
        offset: int,
        retention: Retention,
        salt: str | None,
        adapter: str | None,
        tenant: Namespace | None = None,
        *,
        is_passage: bool = False,
        is_shared: bool = False,
        owner: str = "",
    ) -> Sequence:
        """Build a sequence that only puts the KV of `text` into the cache."""
        generation = Generation(cache_salt=salt, adapter=adapter)
        if is_shared and salt is not None:
            raise OptionError("shared text belongs to no namespace, so it takes no cache_salt")
        tenant = SHARED if is_shared else tenant
        if (offset or is_passage) and (reason := self._cannot_move_reason):
            wanted = "position_offset must be 0" if offset else "passage must be False"
            raise OptionError(f"{wanted}: text cannot be moved, as {reason}")
        text = self.encoder.as_passage(text) if is_passage else text
        tokens = self.encoder.prepare(text, for_generation=False, salt=salt).tokens
        if offset + len(tokens) > self.context_length:
            raise ContextLengthError(
                f"{len(tokens):,} tokens at position_offset {offset:,} end past the model's "
                f"context of {self.context_length:,}"
            )
        request = Request(
            tokens,
            Task.PREFILL_ONLY,
            generation,
            GenerationMode.PREFIX_CACHE,
            tenant=namespace_of(salt) if tenant is None else tenant,
            adapter=self._adapter(adapter),
            owner=owner,
            offset=offset,
            retention=None if retention == Retention() else retention,
            is_user_request=False,
        )
        return self.for_request(request)

    def for_request(self, request: Request) -> Sequence:
        """Wrap a request in a sequence, unless it could not fit even in an empty pool."""
        tokens, costs = request.slots_to_admit, None if request.pins else self._window_costs
        longest = costs.longest_sequence(self._num_slots) if costs else self._num_slots
        if tokens > longest:
            slots = costs.slots_for_sequence(tokens) if costs else tokens
            raise BudgetError(
                f"the prompt and its output may take {tokens:,} tokens of KV, but "
                f"the cache holds {longest:,}; ask for fewer, or raise max_cache_bytes to "
                f"at least {self._cache_spec.budget_for(slots)}"
            ).counted(tokens, longest)
        return Sequence(request, OutputState(request, self.tokenizer), self._rope_scaling)

    def _end_tokens_of(self, generation: Generation, more: frozenset[int]) -> frozenset[int]:
        # A special token decodes to no text, so a stop string that names one is matched by id.
        special = self._special_tokens
        named = frozenset(special[stop] for stop in generation.stop if stop in special)
        return named if generation.ignore_eos else named | more | self._end_tokens

    def _check_logit_bias(self, generation: Generation) -> None:
        if outside := [token for token, _ in generation.logit_bias if token >= self._vocab_size]:
            raise OptionError(
                f"logit_bias has the id {shown(outside[0])}, which is outside the model's "
                f"vocabulary, 0 to {self._vocab_size - 1}"
            )

    def _adapter(self, name: str | None) -> Adapter | None:
        adapters = self.adapters
        if name is not None and name not in adapters:
            raise OptionError(f"no adapter {shown(name)} is loaded; call load_adapter first")
        return None if name is None else adapters[name]


def namespace_of(salt: str | None) -> Namespace:
    return b"" if salt is None else b"salt:" + salt.encode(errors="surrogatepass")
