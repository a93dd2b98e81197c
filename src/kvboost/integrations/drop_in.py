"""Makes a model's own `generate` reuse the cache.

The stock code still prepares the call, picks each token and decides when to stop, so arguments and
results are its own. Only the forward passes go to the engine.
"""

import copy
import re
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache
from transformers.modeling_outputs import CausalLMOutputWithPast

from kvboost.api import KVBoost, client_of
from kvboost.errors import BudgetError, ClosedError, ModelError, OptionError, PromptError
from kvboost.integrations.external_sampling import ExternallySampledBatch
from kvboost.model import check_model, load_tokenizer
from kvboost.options import Generation, GenerationMode, Options
from kvboost.rope import RopeScaling

PLAIN_INPUTS = {
    "attention_mask",
    "position_ids",
    "cache",
    "use_cache",
    "logits_to_keep",
    "tokenizer",
}
IDLE_SETTING = re.compile(r"_token_id$|^use_cache$|^architectures$|^dtype$")
SAMPLES = 61


def patch(
    model: Any,
    tokenizer: Any = None,
    *,
    mode: GenerationMode | str = GenerationMode.PREFIX_CACHE,
    **options: Any,
) -> KVBoost:
    """From now on `model.generate`, and so a pipeline, reuses the cache of the engine returned.

    Reuse is exact unless `mode` is "chunk_kv_reuse". `options` are those of an engine.
    """
    generation = Generation.named({"mode": mode})
    if isinstance(getattr(model, "generate", None), _Generate):
        raise ModelError("the model is patched already; call unpatch first")
    check_model(model)
    if options.get("consume"):
        raise OptionError("consume cannot be used here: some calls need the model's own weights")
    if tokenizer is None:
        if not model.name_or_path:
            raise ModelError("the model does not say where it came from; give its tokenizer too")
        tokenizer = load_tokenizer(model.name_or_path, Options.resolve(options))
    moves = generation.mode is GenerationMode.CHUNK_KV_REUSE
    with warnings.catch_warnings():
        if not moves:
            warnings.filterwarnings("ignore", "text cannot be moved")
        engine = KVBoost(model, tokenizer, **{"strict": moves} | options)
    model.generate = _Generate(model, engine, generation.mode)
    return engine


def unpatch(model: Any) -> None:
    """Undo `patch`, and close its engine."""
    if isinstance(patched := vars(model).get("generate"), _Generate):
        del model.generate
        if patched.earlier:
            model.generate = patched.earlier
        patched.engine.close()


class _Generate:
    def __init__(self, model: Any, engine: KVBoost, mode: GenerationMode) -> None:
        self.engine, self.earlier = engine, vars(model).get("generate")
        self._model, self._mode, self._made_of = model, mode, _makeup(model)
        update_wrapper(self, model.generate, updated=())

    def __reduce__(self) -> Any:
        """A copy of the model is not patched."""
        return partial, (type(self._model).generate, self._model)

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        model = self._model
        changed = _makeup(model) != self._made_of
        if changed:
            warnings.warn(
                "the model has changed, so the cache is not used; patch it anew", stacklevel=2
            )
        if changed or self.earlier or model.training or "assistant_model" in named:
            return (self.earlier or type(model).generate.__get__(model))(*arguments, **named)
        with ExitStack() as stack:
            call = _Call(model, self.engine, self._mode, stack)
            return call.completed(type(model).generate(call.proxy, *arguments, **named))


class _Call:
    """One call, made on a shallow copy of the model so that others may run beside it."""

    def __init__(self, model: Any, engine: KVBoost, mode: GenerationMode, stack: ExitStack) -> None:
        self._model, self._engine, self._mode, self._stack = model, engine, mode, stack
        self._batch: ExternallySampledBatch | None = None
        self.proxy = copy.copy(model)
        vars(self.proxy)["_prefill"] = self._prefill
        stack.callback(vars(self.proxy).clear)

    def completed(self, result: Any) -> Any:
        if self._batch and not isinstance(result, Tensor):
            result["cache"] = _CacheOnDemand(lambda: self._stock_cache(result.sequences[:, :-1]))
        return result

    def _prefill(self, ids: Tensor, config: Any, inputs: dict[str, Any], **named: Any) -> Any:
        mask = inputs.get("attention_mask")
        self._mask = torch.ones_like(ids) if mask is None else mask
        # Past that length, the stock model scales all of a batch's rows by the longest.
        switch = RopeScaling.of(self._model.config.get_text_config(decoder=True)).threshold
        alike = config.max_length <= switch or (ids.shape[1] > switch and self._mask.all())
        if alike and _is_plain(config, inputs, self._mask):
            prompts = [row[kept.bool()].tolist() for row, kept in zip(ids, self._mask, strict=True)]
            most = config.max_length - ids.shape[1]
            with suppress(PromptError, BudgetError, ClosedError, OptionError):
                batch = ExternallySampledBatch(
                    client_of(self._engine), prompts, Generation(most, self._mode)
                )
                self._batch = self._stack.enter_context(batch)
        if not self._batch:
            return type(self._model)._prefill(self.proxy, ids, config, inputs, **named)
        vars(self.proxy)["forward"] = self._forward
        return self._forward(None)

    def _forward(self, input_ids: Tensor | None, **_: Any) -> Any:
        assert self._batch
        logits: Any = self._batch.logits(() if input_ids is None else input_ids[:, -1].tolist())
        return CausalLMOutputWithPast(logits=logits[:, None])

    def _stock_cache(self, ids: Tensor) -> Any:
        mask = torch.cat([self._mask, torch.ones_like(ids[:, self._mask.shape[1] :])], 1)
        settings = {"num_beams": 1, "num_return_sequences": 1, "cache_implementation": None}
        settings |= {"max_new_tokens": 1, "do_sample": False, "return_dict_in_generate": True}
        return type(self._model).generate(self._model, ids, attention_mask=mask, **settings).cache


class _CacheOnDemand(DynamicCache):
    """Few callers look at the cache of a result, so the stock model makes it when one does."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self._make = make

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") and not name.startswith("__deepcopy"):
            raise AttributeError(name)
        made = vars(self).pop("_make")()
        vars(self).update(vars(made))
        self.__class__ = type(made)
        return getattr(self, name)


def _is_plain(config: Any, inputs: dict[str, Any], mask: Tensor) -> bool:
    """Whether the call decodes left-padded ids one by one, and wants only tokens and scores."""
    cache, positions = inputs.get("cache"), inputs.get("position_ids")
    counted = (mask.long().cumsum(1) - 1).clamp(min=0)
    return bool(
        config.get_generation_mode() in ("sample", "greedy_search")
        and config.use_cache
        and not (config.is_assistant or config.cache_implementation or config.guidance_scale)
        and not (config.output_attentions or config.output_hidden_states)
        and not getattr(cache, "_is_user_defined", False)
        and all(name in PLAIN_INPUTS or _is_nothing(name, x) for name, x in inputs.items())
        and (mask[:, 1:] >= mask[:, :-1]).all()
        and (positions is None or (positions == counted).all())
    )


def _is_nothing(name: str, value: Any) -> bool:
    """What a model for images adds to a call that has only text."""
    if isinstance(value, dict):
        return all(each is None for each in value.values())
    return value is None or (name == "mm_token_type_ids" and not value.any())


def _makeup(model: Any) -> list[object]:
    """Changes with the model's settings, modules, hooks, dtype and device, and with its weights.

    A change through `.data` leaves no other trace, so some values of each weight are compared.
    """
    tensors = [x.detach().flatten() for x in model.parameters()]
    tensors += [
        x.flatten() for name, x in model.named_buffers() if not _follows_length(model, name)
    ]
    samples = torch.cat([x[:: len(x) // SAMPLES + 1].float().nan_to_num().cpu() for x in tensors])
    weights = [(x.data_ptr(), x.is_inference() or x._version) for x in model.parameters()]
    modules = [
        (id(each), vars(each).get("forward"), *map(id, _own_hooks(each)))
        for each in model.modules()
    ]
    settings = {k: x for k, x in model.config.to_dict().items() if not IDLE_SETTING.search(k)}
    return [settings, samples.numpy().tobytes(), *weights, *modules]


def _follows_length(model: Any, buffer: str) -> bool:
    """The model itself rewrites such frequencies."""
    scales = RopeScaling.of(model.config.get_text_config(decoder=True)) != RopeScaling()
    return scales and buffer.endswith("inv_freq") and "original" not in buffer


def _own_hooks(module: nn.Module) -> list[Any]:
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    return [x for x in hooks if not getattr(x, "__module__", "").startswith("transformers.")]
