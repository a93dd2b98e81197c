"""Patches a `transformers` model so that its `generate` uses the engine's KV cache.

`transformers` still prepares the inputs, samples each token and decides when to stop, so the
arguments and results are unchanged. Only the forward passes go to the engine.
"""

import copy
import re
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial, update_wrapper
from typing import Any, Unpack

import torch
from torch import Tensor, nn
from transformers import DynamicCache
from transformers.modeling_outputs import CausalLMOutputWithPast

from kvboost.api import KVBoost, client_of
from kvboost.api.keywords import EngineKeywords
from kvboost.errors import BudgetError, ClosedError, ModelError, OptionError, PromptError
from kvboost.integrations.external_sampling import ExternallySampledBatch
from kvboost.model import check_model, load_tokenizer
from kvboost.model.compat import CACHE_NAME, CACHE_NAMES
from kvboost.options import Generation, GenerationMode, Options
from kvboost.rope import RopeScaling

SUPPORTED_INPUTS = {
    "attention_mask",
    "position_ids",
    *CACHE_NAMES,
    "use_cache",
    "logits_to_keep",
    "tokenizer",
}
# Changing one of these config settings does not affect a forward pass.
IGNORED_SETTING = re.compile(r"_token_id$|^use_cache$|^architectures$|^dtype$")
SAMPLES_PER_TENSOR = 61  # the most values of one tensor that are compared to detect a change


def patch(
    model: Any,
    tokenizer: Any = None,
    *,
    mode: GenerationMode | str = GenerationMode.PREFIX_CACHE,
    **options: Unpack[EngineKeywords],
) -> KVBoost:
    """Make `model.generate`, and so any pipeline, use a new engine's KV cache. Return the engine.

    Only exact prefixes are reused, unless `mode` is "chunk_kv_reuse". `options` are those of
    `KVBoost`.
    """
    generation = Generation.named({"mode": mode})
    if isinstance(getattr(model, "generate", None), _PatchedGenerate):
        raise ModelError("the model is patched already; call unpatch first")
    check_model(model)
    if options.get("consume"):
        raise OptionError(
            "consume cannot be used with patch, because some calls run on the model's own weights; "
            "leave it out"
        )
    if tokenizer is None:
        if not model.name_or_path:
            raise ModelError(
                "the model has no name_or_path to load a tokenizer from; pass tokenizer"
            )
        tokenizer = load_tokenizer(model.name_or_path, Options.resolve(options))
    moves_text = generation.mode is GenerationMode.CHUNK_KV_REUSE
    with warnings.catch_warnings():
        if not moves_text:
            warnings.filterwarnings("ignore", "text cannot be moved")
        engine = KVBoost(model, tokenizer, **{"strict": moves_text} | options)
    model.generate = _PatchedGenerate(model, engine, generation.mode)
    return engine


def unpatch(model: Any) -> None:
    """Undo `patch`, and close its engine."""
    if isinstance(patched := vars(model).get("generate"), _PatchedGenerate):
        del model.generate
        if patched.previous_override:
            model.generate = patched.previous_override
        patched.engine.close()


class _PatchedGenerate:
    """The replacement for `model.generate`.

    If the instance already overrode `generate`, every call goes to that override instead.
    """

    def __init__(self, model: Any, engine: KVBoost, mode: GenerationMode) -> None:
        self.engine, self.previous_override = engine, vars(model).get("generate")
        self._model, self._mode, self._initial_state = model, mode, _model_state(model)
        update_wrapper(self, model.generate, updated=())

    def __reduce__(self) -> Any:
        """Reduce to the original `generate`, so that a copied or pickled model is not patched."""
        return partial, (type(self._model).generate, self._model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self._model
        changed = _model_state(model) != self._initial_state
        if changed:
            warnings.warn(
                "the model has changed, so the cache is not used; unpatch it and patch it again",
                stacklevel=2,
            )
        if changed or self.previous_override or model.training or "assistant_model" in kwargs:
            return (self.previous_override or type(model).generate.__get__(model))(*args, **kwargs)
        with ExitStack() as stack:
            call = _GenerateCall(model, self.engine, self._mode, stack)
            return call.with_cache(type(model).generate(call.proxy, *args, **kwargs))


class _GenerateCall:
    """One call of `generate`. It uses a shallow copy of the model, so calls can be concurrent."""

    def __init__(self, model: Any, engine: KVBoost, mode: GenerationMode, stack: ExitStack) -> None:
        self._model, self._engine, self._mode, self._stack = model, engine, mode, stack
        self._batch: ExternallySampledBatch | None = None
        self.proxy = copy.copy(model)
        vars(self.proxy)["_prefill"] = self._prefill
        stack.callback(vars(self.proxy).clear)

    def with_cache(self, result: Any) -> Any:
        """Return the result, with a lazy cache if the engine ran and the result has fields."""
        if self._batch and not isinstance(result, Tensor):
            result[CACHE_NAME] = _LazyCache(lambda: self._compute_cache(result.sequences[:, :-1]))
        return result

    def _prefill(self, ids: Tensor, config: Any, inputs: dict[str, Any], **kwargs: Any) -> Any:
        """Prefill on the engine and route decoding to it, or else leave both to `transformers`."""
        mask = inputs.get("attention_mask")
        self._mask = torch.ones_like(ids) if mask is None else mask
        # Past this length, `transformers` takes a whole batch's RoPE scaling from its longest
        # sequence, while the engine scales each sequence by its own length.
        threshold = RopeScaling.of(self._model.config.get_text_config(decoder=True)).threshold
        same_scaling = config.max_length <= threshold or (
            ids.shape[1] > threshold and self._mask.all()
        )
        if same_scaling and _is_supported(config, inputs, self._mask):
            prompts = [row[kept.bool()].tolist() for row, kept in zip(ids, self._mask, strict=True)]
            max_new_tokens = config.max_length - ids.shape[1]
            with suppress(PromptError, BudgetError, ClosedError, OptionError):
                batch = ExternallySampledBatch(
                    client_of(self._engine), prompts, Generation(max_new_tokens, self._mode)
                )
                self._batch = self._stack.enter_context(batch)
        if not self._batch:
            return type(self._model)._prefill(self.proxy, ids, config, inputs, **kwargs)
        vars(self.proxy)["forward"] = self._forward
        return self._forward(None)

    def _forward(self, input_ids: Tensor | None, **_: Any) -> Any:
        assert self._batch
        logits: Any = self._batch.logits(() if input_ids is None else input_ids[:, -1].tolist())
        return CausalLMOutputWithPast(logits=logits[:, None])

    def _compute_cache(self, ids: Tensor) -> Any:
        """Return the `transformers` cache of these tokens, from a prefill by the original model."""
        mask = torch.cat([self._mask, torch.ones_like(ids[:, self._mask.shape[1] :])], 1)
        settings = {"num_beams": 1, "num_return_sequences": 1, "cache_implementation": None}
        settings |= {"max_new_tokens": 1, "do_sample": False, "return_dict_in_generate": True}
        result = type(self._model).generate(self._model, ids, attention_mask=mask, **settings)
        return getattr(result, CACHE_NAME)


class _LazyCache(DynamicCache):
    """A result's cache, which is computed on first access because few callers use it."""

    def __init__(self, compute: Callable[[], Any]) -> None:
        self._compute = compute

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") and not name.startswith("__deepcopy"):
            raise AttributeError(name)
        cache = vars(self).pop("_compute")()
        vars(self).update(vars(cache))
        self.__class__ = type(cache)
        return getattr(self, name)


def _is_supported(config: Any, inputs: dict[str, Any], mask: Tensor) -> bool:
    """Return whether the engine can serve a call.

    It must decode left-padded token ids one at a time, and ask only for tokens and scores.
    """
    positions = inputs.get("position_ids")
    default_positions = (mask.long().cumsum(1) - 1).clamp(min=0)
    return bool(
        config.get_generation_mode() in ("sample", "greedy_search")
        and config.use_cache
        and not (config.is_assistant or config.cache_implementation or config.guidance_scale)
        and not (config.output_attentions or config.output_hidden_states)
        and not any(getattr(inputs.get(name), "_is_user_defined", False) for name in CACHE_NAMES)
        and all(name in SUPPORTED_INPUTS or _is_empty_input(name, x) for name, x in inputs.items())
        and (mask[:, 1:] >= mask[:, :-1]).all()
        and (positions is None or (positions == default_positions).all())
    )


def _is_empty_input(name: str, value: Any) -> bool:
    """Return whether this is a placeholder that a multimodal model adds to a text-only call."""
    if isinstance(value, dict):
        return all(item is None for item in value.values())
    return value is None or (name == "mm_token_type_ids" and not value.any())


def _model_state(model: Any) -> list[object]:
    """Return a summary of the model's config, modules, hooks, dtype, device and weights.

    A change through `.data` leaves no other trace, so some values of each weight are compared.
    """
    tensors = [x.detach().flatten() for x in model.parameters()]
    tensors += [
        x.flatten() for name, x in model.named_buffers() if not _is_dynamic_rope_buffer(model, name)
    ]
    samples = torch.cat(
        [x[:: len(x) // SAMPLES_PER_TENSOR + 1].float().nan_to_num().cpu() for x in tensors]
    )
    weights = [(x.data_ptr(), x.is_inference() or x._version) for x in model.parameters()]
    modules = [
        (id(module), vars(module).get("forward"), *map(id, _user_hooks(module)))
        for module in model.modules()
    ]
    settings = {k: x for k, x in model.config.to_dict().items() if not IGNORED_SETTING.search(k)}
    return [settings, samples.numpy().tobytes(), *weights, *modules]


def _is_dynamic_rope_buffer(model: Any, buffer: str) -> bool:
    """Return whether this buffer holds RoPE frequencies that the model rewrites as lengths vary."""
    scales = RopeScaling.of(model.config.get_text_config(decoder=True)) != RopeScaling()
    return scales and buffer.endswith("inv_freq") and "original" not in buffer


def _user_hooks(module: nn.Module) -> list[Any]:
    """Return the module's forward hooks, except those that `transformers` installs itself."""
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    return [x for x in hooks if not getattr(x, "__module__", "").startswith("transformers.")]
