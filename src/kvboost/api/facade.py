"""The engine as its users see it."""

import asyncio
import os
import time
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from transformers import PreTrainedTokenizerBase

from kvboost import checks
from kvboost.api.audit import answer, audit
from kvboost.api.explain import explain
from kvboost.api.streams import AsyncStream, Stream
from kvboost.cache.retention import Retention
from kvboost.cache.store.factory import check_tiers
from kvboost.chat.prompts import Prompt
from kvboost.engine.client import EngineClient, OnToken
from kvboost.engine.factory import open_driver
from kvboost.errors import OptionError, PromptError
from kvboost.kernels.devices import best_device
from kvboost.model import (
    load_adapter,
    load_pretrained,
    load_tokenizer,
)
from kvboost.model.parallel import ShardedRunner
from kvboost.options import DEFAULT_MODEL, Generation, GenerationMode, Options
from kvboost.reports import Audit, Explanation
from kvboost.results import GenerationResult

_CHECK_TEXT = (
    "A lighthouse keeper noted the wind, the tide and each passing ship in a log. "
    "On the ninth night a fog came in, and she wrote that"
)


class KVBoost:
    """Generates text with a `transformers` model, and does not read again what it has read.

    A prompt is a string, a list of token ids or a list of chat messages. Methods may be called
    from any thread, and concurrent calls share forward passes.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: PreTrainedTokenizerBase,
        *,
        consume: bool = False,
        **options: Any,
    ) -> None:
        """Serve a loaded model, on its own device. It keeps working for its owner.

        With `consume` it does not: its weights are freed as they are packed, to halve the memory.
        """
        self.options = Options.resolve(options)
        consume = checks.checked("consume", consume, checks.flag)
        self._client = open_driver(model, tokenizer, self.options, consume)
        runner = self._client.runner
        self.tokenizer, self._model_name = tokenizer, model.name_or_path
        self.device, self.kernels = runner.device, runner.kernels.name
        self.context_length, self.support = runner.context_length, runner.support()

    @classmethod
    def from_pretrained(
        cls, model_name: str | os.PathLike[str] = DEFAULT_MODEL, **options: Any
    ) -> Self:
        """Serve a model from the hub or from a folder, on the best device present."""
        resolved = Options.resolve(options)
        device = best_device(resolved.device)
        check_tiers(resolved)
        if resolved.tensor_parallel > 1:
            tokenizer = load_tokenizer(model_name, resolved)
            model: Any = ShardedRunner(model_name, device, resolved)
        else:
            model, tokenizer = load_pretrained(model_name, resolved)
        return cls(model, tokenizer, consume=True, **(options | {"device": device}))

    def warm(
        self,
        text: Prompt,
        position_offset: int = 0,
        *,
        pin: bool = False,
        ttl: float | None = None,
        cache_salt: str | None = None,
        adapter: str | None = None,
    ) -> int:
        """Read `text` exactly and cache it. Returns the number of new chunks.

        Above 0, `position_offset` reads it as if it began there, to serve only as moved text.
        `pin` keeps it from eviction. After `ttl` seconds it is dropped from every tier.
        """
        offset = checks.checked("position_offset", position_offset, checks.whole(0))
        whose = Generation(cache_salt=cache_salt, adapter=adapter)
        request = self._client.inputs.warming(text, offset, Retention.checked(pin, ttl), whose)
        self._client.finish([request])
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

        The keywords are the other fields of `options.Generation`, such as `top_p`, `stop`, `seed`,
        `logprobs`, `json_schema` and `cache_salt`.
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
        _check_callback("on_token", on_token)
        generation = _generation(max_new_tokens, mode, temperature, do_sample, keywords)
        request = self._client.inputs.request(prompt, generation)
        return Stream(self._client.follow([request], on_token), partial(request.result, entered))

    async def agenerate(self, prompt: Prompt, *arguments: Any, **keywords: Any) -> GenerationResult:
        """As `generate`, for a coroutine. Cancelling it cancels the request."""
        async with await asyncio.to_thread(self.astream, prompt, *arguments, **keywords) as stream:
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
        **keywords: Any,
    ) -> AsyncStream:
        """As `stream`, for `async for`."""
        entered = time.perf_counter()
        _check_callback("on_token", on_token)
        generation = _generation(max_new_tokens, mode, temperature, do_sample, keywords)
        request = self._client.inputs.request(prompt, generation)
        return AsyncStream(request, entered, self._client.submit, on_token)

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
        requests = self._client.inputs.requests(prompts, generation)
        self._client.finish(requests)
        return [request.result(entered) for request in requests]

    def explain(
        self,
        prompt: Prompt,
        max_new_tokens: int = 64,
        mode: GenerationMode | str = GenerationMode.CHUNK_KV_REUSE,
        *,
        cache_salt: str | None = None,
        adapter: str | None = None,
    ) -> Explanation:
        """What `generate` would reuse now, and where the exact prefix ends.

        It stores nothing, and evicts only to load what a lower tier has. Healing may go on
        afterwards, and make more of a prompt exact.
        """
        values = {"max_new_tokens": max_new_tokens, "mode": mode, "cache_salt": cache_salt}
        generation = Generation.named(values | {"adapter": adapter})
        request = self._client.inputs.request(prompt, generation, dry=True, counted=False)
        self._client.finish([request])
        return explain(self._client, request)

    def audit(
        self,
        prompts: Sequence[Prompt],
        max_new_tokens: int = 32,
        mode: GenerationMode | str = GenerationMode.CHUNK_KV_REUSE,
        *,
        tolerance: float = 0.15,
        stop: str | Sequence[str] = (),
        on_progress: Callable[[str], object] | None = None,
    ) -> Audit:
        """Replay `prompts` in order, greedily, with reuse and without, and recommend a setting.

        A setting passes if first tokens stay close, and at most `tolerance` of the answers that
        used moved text change. The replays share the pool, so they may evict other text.
        """
        tolerance = checks.checked("tolerance", tolerance, checks.share)
        generation = Generation.named(
            {"max_new_tokens": max_new_tokens, "mode": mode, "stop": stop}
        )
        if generation.mode is GenerationMode.BASELINE:
            raise OptionError(
                "mode must be prefix_cache or chunk_kv_reuse: baseline reuses nothing"
            )
        _check_callback("on_progress", on_progress)
        requests = self._client.inputs.requests(prompts, generation)
        tokens = [each.prompt.tolist() for each in requests]
        if not tokens:
            raise PromptError("there are no prompts to audit")
        return audit(self._client, tokens, generation, tolerance, on_progress or (lambda _: None))

    def verify_correctness(self, max_new_tokens: int = 32) -> bool:
        """Whether a greedy answer from a cached prefix equals the one with no cache.

        With `kv_cache_bits` under 16, the prefix is quantized first.
        """
        client, generation = self._client, Generation(max_new_tokens, ignore_eos=True)
        prompt = client.inputs.encoder.encode(_CHECK_TEXT).tolist()
        with client.private_namespace() as private:
            full = answer(
                client, prompt, replace(generation, mode=GenerationMode.BASELINE), private
            )
            answer(client, prompt[:-2], Generation(1), private)
            with client.alone() as loop:
                loop.cache.quantize(private)
            cached = answer(client, prompt, generation, private)
        return cached.cached_tokens > 0 and cached.token_ids == full.token_ids

    @property
    def adapters(self) -> tuple[str, ...]:
        """The names of those that are loaded."""
        return self._client.adapters

    def load_adapter(self, name: str, path: str | os.PathLike[str]) -> None:
        """Make a PEFT LoRA adapter, from a folder or the hub, available as `adapter=name`.

        It takes the place of any of that name. Each adapter has KV of its own.
        """
        name, runner = checks.checked("name", name, checks.text), self._client.runner
        if not isinstance(path, str | os.PathLike):
            raise OptionError(f"path must be a string or a path, not {type(path).__name__}")
        if self.options.tensor_parallel > 1:
            raise OptionError("adapters cannot be loaded with tensor_parallel; merge it first")
        token = self.options.token
        adapter = load_adapter(path, runner.linears, runner.kernels, runner.device, token)
        names = [Path(each or "").name.lower() for each in (adapter.base, self._model_name)]
        if all(names) and names[0] != names[1]:  # shapes cannot tell two tunings of a model apart
            warnings.warn(f"{name!a} was made for {names[0]!a}, not {names[1]!a}", stacklevel=2)
        self._client.set_adapter(name, adapter)

    def unload_adapter(self, name: str) -> None:
        if name not in self.adapters:
            raise OptionError(f"no adapter {checks.shown(name)} is loaded")
        self._client.set_adapter(name, None)

    def cache_stats(self) -> dict[str, Any]:
        """What the cache holds, and how requests have fared since it was last reset."""
        return self._client.stats()

    def reset_cache(self) -> None:
        """Empty this machine's tiers of this model's KV, and zero the counts. Requests go on."""
        self._client.reset()

    def flush(self) -> None:
        """Wait until the disk and the remote tier have all that is cached, or have failed."""
        self._client.flush()

    def close(self) -> None:
        """Finish pending writes and free the memory. Other calls then raise `ClosedError`."""
        self._client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def client_of(engine: KVBoost) -> EngineClient:
    """For KVBoost's own upper layers. Unlike the facade, it may change between releases."""
    return engine._client  # noqa: SLF001


def _generation(
    max_new_tokens: int, mode: str, temperature: float, do_sample: bool, keywords: dict[str, Any]
) -> Generation:
    named = {"max_new_tokens": max_new_tokens, "mode": mode, "temperature": temperature}
    return Generation.named(named | {"do_sample": do_sample} | keywords)


def _check_callback(name: str, callback: object) -> None:
    if callback is not None and not callable(callback):
        raise OptionError(f"{name} must be a function, not {type(callback).__name__}")
