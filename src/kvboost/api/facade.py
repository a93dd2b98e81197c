"""`KVBoost`, the class that users call."""

import asyncio
import os
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self, Unpack

from transformers import PreTrainedTokenizerBase

from kvboost import checks
from kvboost.api.audit import Auditor
from kvboost.api.batch import run_batch
from kvboost.api.explain import explain
from kvboost.api.keywords import EngineKeywords, GenerateKeywords, LoaderKeywords
from kvboost.api.loader_arguments import as_options
from kvboost.api.replay import agree_to_rounding, run_untracked
from kvboost.api.streams import AsyncStream, Stream
from kvboost.cache.retention import Retention
from kvboost.cache.store.factory import check_tiers
from kvboost.chat.prompts import CHAT_OPTIONS, Prompt, with_chat_options
from kvboost.engine.client import EngineClient, OnToken
from kvboost.engine.factory import build_client
from kvboost.engine.sequence import Sequence as EngineSequence
from kvboost.errors import OptionError, PromptError
from kvboost.kernels.devices import best_device
from kvboost.model import LOADING, add_end_tokens, load_adapter, load_recorded, load_tokenizer
from kvboost.model.parallel import ShardedRunner
from kvboost.options import DEFAULT_MODEL, Generation, GenerationMode, Options
from kvboost.reports import Audit, Explanation
from kvboost.results import GenerationResult

_CHECK_TEXT = (
    "A lighthouse keeper noted the wind, the tide and each passing ship in a log. "
    "On the ninth night a fog came in, and she wrote that"
)


class KVBoost:
    """Generates text with a `transformers` model, reusing the KV cache across requests.

    A prompt is a string, a list of token ids or a list of chat messages. Methods may be called
    from any thread, and concurrent calls share forward passes.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: PreTrainedTokenizerBase,
        *,
        consume: bool = False,
        **options: Unpack[EngineKeywords],
    ) -> None:
        """Serve a loaded model on its own device. The model stays usable for other code.

        With `consume=True` its weights are freed as they are packed, which halves the memory and
        leaves the model unusable.
        """
        self.options = Options.resolve(options)
        consume = checks.checked("consume", consume, checks.flag)
        with LOADING:
            self._client = build_client(model, tokenizer, self.options, consume)
        runner = self._client.runner
        self.tokenizer, self._model_name = tokenizer, model.name_or_path
        self.device, self.kernels = runner.device, runner.kernels.name
        self.context_length, self.support = self._client.inputs.context_length, runner.support()

    @classmethod
    def from_pretrained(
        cls, model_name: str | os.PathLike[str] = DEFAULT_MODEL, **options: Unpack[LoaderKeywords]
    ) -> Self:
        """Serve a model from the hub or from a folder, on the best device present.

        It also takes the usual arguments of `transformers`, such as `torch_dtype` and `device_map`.
        """
        translated = as_options(options)
        resolved = Options.resolve(translated)
        device = best_device(resolved.device)
        check_tiers(resolved)
        if resolved.tensor_parallel > 1:
            tokenizer = load_tokenizer(model_name, resolved)
            model: Any = ShardedRunner(model_name, device, resolved)
            add_end_tokens(model.generation_config, tokenizer, model.vocab_size)
        else:
            model, tokenizer = load_recorded(model_name, resolved)
        translated["device"] = device
        return cls(model, tokenizer, consume=True, **translated)

    def warm(
        self,
        text: Prompt,
        position_offset: int = 0,
        *,
        pin: bool = False,
        ttl: float | None = None,
        cache_salt: str | None = None,
        adapter: str | None = None,
        tools: Sequence[Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        passage: bool = False,
        shared: bool = False,
    ) -> int:
        """Prefill `text` and cache its KV. Returns the number of new chunks.

        With a `position_offset` above 0, the text is prefilled as if it began at that position,
        and can be reused only as moved text. `pin` protects it from eviction. After `ttl` seconds
        it is dropped from every tier. `tools` and the two after it are those of `generate`.

        `passage` is for text that prompts will quote, such as a retrieved document. It is prefilled
        after a neutral lead-in, so it needs half the repair, and is never an exact prefix.
        Requests with any `cache_salt` may reuse `shared` text.
        """
        text = with_chat_options(text, tools, chat_template_kwargs, continue_final_message)
        offset = checks.checked("position_offset", position_offset, checks.integer(0))
        retention = Retention.checked(pin, ttl)
        is_shared = checks.checked("shared", shared, checks.flag)
        is_passage = checks.checked("passage", passage, checks.flag)
        sequence = self._client.inputs.for_prefill(
            text, offset, retention, cache_salt, adapter, is_passage=is_passage, is_shared=is_shared
        )
        self._client.run([sequence])
        return sequence.output.chunks_stored

    def generate(
        self,
        prompt: Prompt,
        max_new_tokens: int = 64,
        mode: GenerationMode | str = GenerationMode.CHUNK_KV_REUSE,
        temperature: float = 1.0,
        do_sample: bool = False,
        *,
        on_token: OnToken | None = None,
        **keywords: Unpack[GenerateKeywords],
    ) -> GenerationResult:
        """Continue `prompt`. `on_token` is called with each token's id, in the caller's thread.

        The keywords are the other fields of `options.Generation`, such as `top_p`, `stop`, `seed`,
        `logprobs`, `json_schema` and `cache_salt`. A prompt of messages also takes `tools`,
        `chat_template_kwargs` and `continue_final_message`, as `apply_chat_template` does.
        """
        entered = time.perf_counter()
        generation = _generation(max_new_tokens, mode, temperature, do_sample, keywords, on_token)
        sequence = self._new_sequence(prompt, generation, keywords)
        self._client.run([sequence], on_token)
        return sequence.output.result(entered)

    def stream(
        self,
        prompt: Prompt,
        max_new_tokens: int = 64,
        mode: GenerationMode | str = GenerationMode.CHUNK_KV_REUSE,
        temperature: float = 1.0,
        do_sample: bool = False,
        *,
        on_token: OnToken | None = None,
        **keywords: Unpack[GenerateKeywords],
    ) -> Stream:
        """Like `generate`, but return a stream of text. Bad input is refused at once."""
        entered = time.perf_counter()
        generation = _generation(max_new_tokens, mode, temperature, do_sample, keywords, on_token)
        sequence = self._new_sequence(prompt, generation, keywords)
        return Stream(
            self._client.stream([sequence], on_token), partial(sequence.output.result, entered)
        )

    async def agenerate(
        self,
        prompt: Prompt,
        max_new_tokens: int = 64,
        mode: GenerationMode | str = GenerationMode.CHUNK_KV_REUSE,
        temperature: float = 1.0,
        do_sample: bool = False,
        *,
        on_token: OnToken | None = None,
        **keywords: Unpack[GenerateKeywords],
    ) -> GenerationResult:
        """Like `generate`, for asyncio. Cancelling the coroutine aborts the request."""
        entered = time.perf_counter()
        generation = _generation(max_new_tokens, mode, temperature, do_sample, keywords, on_token)
        # Tokenizing a long prompt, or compiling a grammar, would block the event loop.
        sequence = await asyncio.to_thread(self._new_sequence, prompt, generation, keywords)
        async with AsyncStream(self._client, sequence, entered, on_token) as stream:
            while await stream.next_piece():
                pass
            return stream.result

    def astream(
        self,
        prompt: Prompt,
        max_new_tokens: int = 64,
        mode: GenerationMode | str = GenerationMode.CHUNK_KV_REUSE,
        temperature: float = 1.0,
        do_sample: bool = False,
        *,
        on_token: OnToken | None = None,
        **keywords: Unpack[GenerateKeywords],
    ) -> AsyncStream:
        """Like `stream`, for `async for`."""
        entered = time.perf_counter()
        generation = _generation(max_new_tokens, mode, temperature, do_sample, keywords, on_token)
        sequence = self._new_sequence(prompt, generation, keywords)
        return AsyncStream(self._client, sequence, entered, on_token)

    def generate_batch(
        self,
        prompts: Sequence[Prompt],
        max_new_tokens: int = 64,
        mode: GenerationMode | str = GenerationMode.CHUNK_KV_REUSE,
        temperature: float = 1.0,
        do_sample: bool = False,
        **keywords: Unpack[GenerateKeywords],
    ) -> list[GenerationResult]:
        """Run `generate` for all the prompts together. A shared prefix is prefilled once."""
        entered = time.perf_counter()
        chat_options = [*map(keywords.get, CHAT_OPTIONS)]
        generation = _generation(max_new_tokens, mode, temperature, do_sample, keywords)
        sequences = self._client.inputs.for_batch(prompts, generation, chat_options)
        return run_batch(self._client, sequences, entered)

    def explain(
        self,
        prompt: Prompt,
        max_new_tokens: int = 64,
        mode: GenerationMode | str = GenerationMode.CHUNK_KV_REUSE,
        *,
        cache_salt: str | None = None,
        adapter: str | None = None,
        tools: Sequence[Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
    ) -> Explanation:
        """Report what `generate` would reuse now, and where the exact prefix ends.

        It stores nothing, and evicts only to load what a lower tier has. Healing may go on
        afterwards, and make more of a prompt exact.
        """
        values = {"max_new_tokens": max_new_tokens, "mode": mode, "cache_salt": cache_salt}
        generation = Generation.named(values | {"adapter": adapter})
        prompt = with_chat_options(prompt, tools, chat_template_kwargs, continue_final_message)
        dry_run = self._client.inputs.for_dry_run(prompt, generation)
        self._client.run([dry_run])
        return explain(self._client, dry_run)

    def audit(
        self,
        prompts: Sequence[Prompt],
        max_new_tokens: int = 32,
        mode: GenerationMode | str = GenerationMode.CHUNK_KV_REUSE,
        *,
        tolerance: float = 0.15,
        stop: str | Sequence[str] = (),
        on_progress: Callable[[str], object] | None = None,
        warm: Sequence[Prompt] = (),
        quantized: "KVBoost | None" = None,
    ) -> Audit:
        """Replay `prompts` in order, greedily, with reuse and without, and recommend a setting.

        A setting passes if the KL divergence over whole replies is small, and at most `tolerance`
        of the outputs that used moved text change. Each replay first caches the texts in `warm`.
        `quantized` is an engine with a quantized copy of the model, whose loss is reported for
        comparison. The replays share the pool, and may evict other text.
        """
        tolerance = checks.checked("tolerance", tolerance, checks.fraction)
        generation = Generation.named(
            {"max_new_tokens": max_new_tokens, "mode": mode, "stop": stop}
        )
        if generation.mode is GenerationMode.BASELINE:
            raise OptionError(
                "mode must be prefix_cache or chunk_kv_reuse: baseline reuses nothing"
            )
        _check_callback("on_progress", on_progress)
        sequences = self._client.inputs.for_batch(prompts, generation)
        tokens = [sequence.request.prompt.tolist() for sequence in sequences]
        if not tokens:
            raise PromptError("there are no prompts to audit")
        if isinstance(warm, str | Mapping) or not isinstance(warm, Sequence):
            raise PromptError(f"warm must be a list of texts, not {type(warm).__name__}")
        for text in warm:  # each is validated before the long replays
            self._client.inputs.for_prefill(text, 0, Retention(), None, None)
        if quantized is not None and not isinstance(quantized, KVBoost):
            raise OptionError(f"quantized must be an engine, not {type(quantized).__name__}")
        report = on_progress or (lambda _: None)
        auditor = Auditor(self._client, tokens, warm, generation, tolerance, report)
        return auditor.run(client_of(quantized) if quantized else None)

    def verify_correctness(self, max_new_tokens: int = 32) -> bool:
        """Check that greedy output from a cached prefix equals the output with no cache.

        With `kv_cache_bits` under 16, the prefix is quantized first. A GPU's rounding depends on
        the batch, so there the two outputs may also diverge at a near tie.
        """
        client, generation = self._client, Generation(max_new_tokens, ignore_eos=True, logprobs=10)
        prompt = client.inputs.encoder.encode(_CHECK_TEXT).tolist()
        with client.private_namespace() as private:
            full = run_untracked(
                client, prompt, replace(generation, mode=GenerationMode.BASELINE), private
            )
            run_untracked(client, prompt[:-2], Generation(1), private)
            with client.between_steps() as core:
                core.cache.quantize(private)
            cached = run_untracked(client, prompt, generation, private)
        if cached.exact and self.device.type != "cpu":
            return cached.cached_tokens > 0 and agree_to_rounding(cached.logprobs, full.logprobs)
        return cached.cached_tokens > 0 and cached.token_ids == full.token_ids

    @property
    def adapters(self) -> tuple[str, ...]:
        """The names of the loaded LoRA adapters."""
        return self._client.adapters

    def load_adapter(self, name: str, path: str | os.PathLike[str]) -> None:
        """Make a PEFT LoRA adapter, from a folder or the hub, available as `adapter=name`.

        It replaces any adapter of that name. Adapters never share KV.
        """
        name, runner = checks.checked("name", name, checks.text), self._client.runner
        if not isinstance(path, str | os.PathLike):
            raise OptionError(f"path must be a string or a path, not {type(path).__name__}")
        if self.options.tensor_parallel > 1:
            raise OptionError("adapters cannot be loaded with tensor_parallel; merge it first")
        token = self.options.token
        adapter = load_adapter(path, runner.linears, runner.kernels, runner.device, token)
        names = [Path(each or "").name.lower() for each in (adapter.base, self._model_name)]
        # Names are compared because shapes cannot tell two fine-tunes of a model apart.
        if all(names) and names[0] != names[1]:
            warnings.warn(f"{name!a} was made for {names[0]!a}, not {names[1]!a}", stacklevel=2)
        self._client.set_adapter(name, adapter)

    def unload_adapter(self, name: str) -> None:
        """Remove an adapter and its KV in the pool. Requests that are using it are not affected."""
        if name not in self.adapters:
            raise OptionError(f"no adapter {checks.shown(name)} is loaded")
        self._client.set_adapter(name, None)

    def cache_stats(self) -> dict[str, Any]:
        """Return what the cache holds, and the hit statistics since it was last reset."""
        return self._client.stats()

    def reset_cache(self) -> None:
        """Drop this model's KV from the pool, host memory and disk, and zero the statistics."""
        self._client.reset()

    def flush(self) -> None:
        """Wait until pending writes to the disk and the remote tier have finished or failed."""
        self._client.flush()

    def close(self) -> None:
        """Finish pending writes and free the memory. Other calls then raise `ClosedError`."""
        self._client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _new_sequence(
        self, prompt: Prompt, generation: Generation, keywords: Mapping[str, Any]
    ) -> EngineSequence:
        prompt = with_chat_options(prompt, *map(keywords.get, CHAT_OPTIONS))
        return self._client.inputs.for_generation(prompt, generation)


def client_of(engine: KVBoost) -> EngineClient:
    """Return the engine's client, for KVBoost's own tools. It may change between releases."""
    return engine._client  # noqa: SLF001


def _generation(
    max_new_tokens: int,
    mode: str,
    temperature: float,
    do_sample: bool,
    keywords: Mapping[str, Any],
    on_token: OnToken | None = None,
) -> Generation:
    _check_callback("on_token", on_token)
    named = {"max_new_tokens": max_new_tokens, "mode": mode, "temperature": temperature}
    others = {name: value for name, value in keywords.items() if name not in CHAT_OPTIONS}
    return Generation.named(named | {"do_sample": do_sample} | others)


def _check_callback(name: str, callback: object) -> None:
    if callback is not None and not callable(callback):
        raise OptionError(f"{name} must be a function, not {type(callback).__name__}")
