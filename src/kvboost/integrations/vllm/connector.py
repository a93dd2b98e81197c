"""Everything that touches vLLM: its connector interface, its config, its model and its cache.

Beyond the connector interface, this relies on three things in vLLM. The model runner is on the call
stack when the KV caches are registered. A model attends through `Attention` modules. And a back end
writes KV through `impl.do_kv_cache_update`, which hides the layout of its blocks.
"""

import inspect
import json
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any

import prometheus_client
import vllm
import vllm.envs
from packaging.specifiers import SpecifierSet
from torch import Tensor, nn

from kvboost.errors import ModelError, OptionError

SUPPORTED_VERSIONS = SpecifierSet("==0.32.*")
if not SUPPORTED_VERSIONS.contains(vllm.__version__, prereleases=True):
    raise OptionError(
        f"KVBoostConnector needs vllm{SUPPORTED_VERSIONS}, but {vllm.__version__} is installed"
    )

# ruff: noqa: E402
from vllm.distributed.kv_transfer.kv_connector.v1 import base, metrics
from vllm.forward_context import set_forward_context
from vllm.logger import init_logger
from vllm.lora.layers import BaseLayerWithLoRA, FusedMoEWithLoRA
from vllm.lora.utils import get_adapter_absolute_path
from vllm.model_executor.layers.attention import Attention

from kvboost.cache.spec import KVCacheSpec
from kvboost.cache.store.factory import Identity, check_tiers
from kvboost.engine.budgets import split_kv_budget
from kvboost.engine.factory import build_core
from kvboost.integrations.vllm import settings
from kvboost.integrations.vllm.messages import Commands, Prompt, Replies
from kvboost.integrations.vllm.runner import Attend, RepairRunner
from kvboost.integrations.vllm.tracker import RequestTracker
from kvboost.integrations.vllm.worker import CacheWorker
from kvboost.kernels import AttentionParams
from kvboost.model import load_tokenizer
from kvboost.model.loaders.source import folder_of
from kvboost.options import GenerationMode, Options

# By Prometheus counter: its help text, and a map from the tracker's counts to its `kind` label.
COUNTERS = {
    "vllm:kvboost_prompt_tokens": (
        "Prompt tokens of finished requests, by where their KV came from.",
        {f"{kind}_tokens": kind for kind in ("exact", "moved", "repaired", "new")},
    ),
    "vllm:kvboost_requests": (
        "Finished requests, by whether they used approximate KV.",
        {"exact_requests": "exact", "approximate_requests": "approximate"},
    ),
    "vllm:kvboost_failures": (
        "Failures that cost a recomputation.",
        {"failed_loads": "load"},
    ),
}

log = init_logger("vllm.kvboost")


@dataclass
class _ToWorker(base.KVConnectorMetadata):
    commands: Commands


@dataclass
class _ToScheduler(base.KVConnectorWorkerMetadata):
    replies: Replies

    def aggregate(self, other: "_ToScheduler") -> "_ToScheduler":
        raise NotImplementedError("KVBoostConnector runs with one worker")


class KVBoostConnector(base.KVConnectorBase_V1):
    """vLLM makes one instance in its scheduler and one in its worker."""

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        extra_config = self._kv_transfer_config.kv_connector_extra_config
        self._options, self._mode = settings.read_settings(extra_config)
        check_tiers(self._options)
        _check_config(vllm_config)
        self._tracker, self._replies = RequestTracker(), Replies()
        self._adapters = settings.AdapterHashes(
            get_adapter_absolute_path, may_swap=vllm.envs.VLLM_ALLOW_RUNTIME_LORA_UPDATING
        )
        self._requests: dict[str, Any] = {}
        self._worker: CacheWorker | None = None

    @property
    def requires_kv_delivery(self) -> bool:
        """No request depends on KV being stored, as it would in disaggregated prefill."""
        return False

    # In the scheduler.

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        """Loads are asynchronous, so that vLLM learns of a failure before it runs any row."""
        self._requests[request.request_id] = request
        offered = self._tracker.offered_tokens(request.request_id, partial(self._prompt, request))
        return offered, bool(offered)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._tracker.admit(request.request_id, num_external_tokens, *blocks.get_block_ids())

    def build_connector_meta(self, scheduler_output: Any) -> _ToWorker:
        scheduled = scheduler_output.num_scheduled_tokens
        for request_id in self._requests_with_suspect_kv(scheduled):
            self._tracker.stop_caching(request_id)
        for request_id, num_rows in scheduled.items():
            if self._tracker.is_prefilling(request_id):
                (blocks,) = self._kv_cache_manager.get_block_ids(request_id)
                start = self._requests[request_id].num_computed_tokens
                self._tracker.schedule(request_id, start, num_rows, blocks)
        return _ToWorker(self._tracker.take_commands())

    def update_connector_output(self, connector_output: Any) -> None:
        if message := connector_output.kv_connector_worker_meta:
            self._tracker.receive(message.replies)

    def request_finished(self, request: Any, block_ids: Any) -> tuple[bool, dict[str, Any] | None]:
        """Return that vLLM may free the blocks now, and the response's `kv_transfer_params`."""
        self._requests.pop(request.request_id, None)
        report = self._tracker.finish(request.request_id)
        if report and not report["exact"]:  # not every kind of response has room for the report
            log.info("KVBoost used approximate KV: %s", json.dumps(report))
        return False, {"kvboost": report} if report else None

    def reset_cache(self) -> bool:
        self._tracker.reset()
        return True

    def get_kv_connector_stats(self) -> "_Stats | None":
        counts = self._tracker.take_counts()
        return _Stats(counts) if counts else None

    def _requests_with_suspect_kv(self, request_ids: Collection[str]) -> list[str]:
        """Return the base model's requests in a batch that also has a LoRA request, on a CPU.

        vLLM's CPU back end wrongly computes their rows with the adapter in its last LoRA slot.
        """
        if self._vllm_config.device_config.device_type != "cpu":
            return []
        base_model = [name for name in request_ids if not self._requests[name].lora_request]
        return base_model if len(base_model) < len(request_ids) else []

    def _prompt(self, request: Any) -> Prompt:
        mode, adapter = settings.mode_of(request.kv_transfer_params, self._mode), None
        # vLLM's beam search drops `kv_transfer_params`, so it could not ask for exact reuse.
        if "-beam-" in request.request_id and mode is GenerationMode.CHUNK_KV_REUSE:
            mode = GenerationMode.PREFIX_CACHE
        if lora := request.lora_request:
            adapter = self._adapters.of(lora.lora_int_id, lora.lora_path, lora.load_inplace)
        # The KV of such a request depends on more than its tokens and a known adapter.
        if request.mm_features or request.prompt_embeds is not None or (lora and not adapter):
            mode = GenerationMode.BASELINE
        tokens, reads_cache = [*request.all_token_ids], not request.skip_reading_prefix_cache
        return Prompt(tokens, mode, request.cache_salt, adapter, reads_cache)

    # In the worker.

    def register_kv_caches(self, kv_caches: dict[str, Tensor]) -> None:
        config, options = self._vllm_config, self._options
        model = _VllmModel(_model_on_the_stack(), config, self._kv_cache_config)
        runner = RepairRunner(model)
        if runner.cannot_move_reason and self._mode is GenerationMode.CHUNK_KV_REUSE:
            raise ModelError(
                f"KVBoost cannot move text in this model: {runner.cannot_move_reason}. Put "
                '"mode": "prefix_cache" in kv_connector_extra_config to reuse exact prefixes only'
            )
        source = config.model_config
        hub = Options(
            revision=source.tokenizer_revision, trust_remote_code=source.trust_remote_code
        )
        tokenizer = load_tokenizer(source.tokenizer, hub)
        (budget,) = split_kv_budget([runner], options)
        is_stored = options.disk_cache_dir or options.remote_cache
        identity = Identity(_fingerprint(config, runner) if is_stored else b"")
        self._worker = CacheWorker(
            *build_core(runner, tokenizer, options, budget, (), identity), model
        )
        model.on_kv_write(self._worker.capture)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """`wait_for_save` does the loads, after vLLM has launched its own pass."""

    def bind_connector_metadata(self, connector_metadata: _ToWorker) -> None:
        super().bind_connector_metadata(connector_metadata)
        assert self._worker
        self._worker.before_forward(connector_metadata.commands)

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only after all its layers are loaded."""

    def save_kv_layer(self, *args: Any, **kwargs: Any) -> None:
        """KV is copied before it enters the blocks, whose layout depends on the back end."""

    def wait_for_save(self) -> None:
        assert self._worker
        self._replies = self._worker.after_forward(self._get_connector_metadata().commands)

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        loads = self._replies.loads
        failed = {request_id for request_id, succeeded in loads.items() if not succeeded}
        return base.KVConnectorTransferResults(finished_recving={*loads}, failed_recving=failed)

    def build_connector_worker_meta(self) -> _ToScheduler | None:
        replies, self._replies = self._replies, Replies()
        return None if replies == Replies() else _ToScheduler(replies)

    def shutdown(self) -> None:
        if self._worker:
            self._worker.core.close()

    # In the API server.

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> "_Stats":
        return _Stats(data or {})

    @classmethod
    def build_prom_metrics(cls, *args: Any, **kwargs: Any) -> "_Metrics":
        return _Metrics(*args, **kwargs)


@dataclass
class _Stats(metrics.KVConnectorStats):
    data: dict[str, int]

    def reset(self) -> None:
        self.data = {}

    def aggregate(self, other: "_Stats") -> "_Stats":
        return _Stats(dict(Counter(self.data) + Counter(other.data)))

    def reduce(self) -> dict[str, int]:
        return self.data

    def is_empty(self) -> bool:
        return not self.data


class _Metrics(metrics.KVConnectorPromMetrics):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._counters: dict[tuple[int, str], prometheus_client.Counter] = {}
        for name, (text, kinds) in COUNTERS.items():
            counter = self._counter_cls(name, text, [*self._labelnames, "kind"])
            for engine, labels in self.per_engine_labelvalues.items():
                for count, kind in kinds.items():
                    self._counters[engine, count] = counter.labels(*labels, kind)

    def observe(self, transfer_stats_data: dict[str, int], engine_idx: int = 0) -> None:
        for count, amount in transfer_stats_data.items():
            self._counters[engine_idx, count].inc(amount)


class _VllmModel:
    """vLLM's model and KV cache, as a `ServedModel`."""

    def __init__(self, model: nn.Module, vllm_config: Any, kv_cache_config: Any) -> None:
        self._model, self._vllm_config = model, vllm_config
        self._layers = _attention_layers(model, kv_cache_config)
        first, model_config = self._layers[0], vllm_config.model_config
        self.config, self.context_length = model_config.hf_text_config, model_config.max_model_len
        self.device = first.kv_cache.device
        self.block_size = kv_cache_config.kv_cache_groups[0].kv_cache_spec.block_size
        sizes = len(self._layers), first.num_kv_heads, first.head_size
        self.cache_spec = KVCacheSpec.uniform(*sizes, model_config.dtype)
        self.attention = [
            AttentionParams(x.impl.scale, cap=getattr(x.impl, "logits_soft_cap", None))
            for x in self._layers
        ]
        self._original_writers = [layer.impl.do_kv_cache_update for layer in self._layers]
        self._lora_layers = [x for x in model.modules() if isinstance(x, BaseLayerWithLoRA)]
        has_adapted_experts = any(isinstance(x, FusedMoEWithLoRA) for x in self._lora_layers)
        self.cannot_run_reason = "LoRA has replaced its experts" if has_adapted_experts else None

    def forward(self, token_ids: Tensor, positions: Tensor, attend: Attend) -> None:
        def attend_in(number: int, query: Tensor, key: Tensor, value: Tensor, **_: Any) -> Tensor:
            head_dim = self._layers[number].head_size
            heads = (x.view(len(x), -1, head_dim) for x in (query, key, value))
            return attend(number, *heads).flatten(1)

        with ExitStack() as stack:
            for number, layer in enumerate(self._layers):
                stack.enter_context(_with_forward(layer, partial(attend_in, number)))
            for layer in self._lora_layers:  # they still have the adapters of vLLM's own batch
                stack.enter_context(_with_forward(layer, layer.base_layer.forward))
            with set_forward_context(None, self._vllm_config, len(token_ids), skip_compiled=True):
                self._model(input_ids=token_ids, positions=positions)

    def write_kv(self, layer: int, key: Tensor, value: Tensor, vllm_slots: Tensor) -> None:
        module = self._layers[layer]
        self._original_writers[layer](module, key, value, module.kv_cache, vllm_slots)

    def on_kv_write(self, listener: Callable[[int, Tensor, Tensor, Tensor], None]) -> None:
        """Have vLLM's own passes show each layer's new KV and its slots to `listener`."""

        def write(
            number: int, layer: Any, key: Tensor, value: Tensor, cache: Any, slots: Tensor
        ) -> None:
            listener(number, key, value, slots)
            self._original_writers[number](layer, key, value, cache, slots)

        for number, layer in enumerate(self._layers):
            layer.impl.do_kv_cache_update = partial(write, number)


@contextmanager
def _with_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]


def _model_on_the_stack() -> Any:
    """Return the model of the runner that is calling, since a connector is not given it."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if get_model := getattr(frame.f_locals.get("self"), "get_model", None):
            return get_model()
    raise ModelError("KVBoostConnector cannot find vLLM's model; use vLLM's own worker class")


def _check_config(config: Any) -> None:
    """Refuse what the connector cannot serve rightly, and say what to change."""
    model, cache, parallel = config.model_config, config.cache_config, config.parallel_config
    transfer, fusions = config.kv_transfer_config, config.compilation_config.pass_config
    problems = []
    if cache.enable_prefix_caching:
        problems.append("add --no-enable-prefix-caching, or vLLM would keep moved KV as exact")
    if transfer.kv_load_failure_policy != "recompute":
        problems.append('set "kv_load_failure_policy": "recompute", so that no request fails')
    if transfer.kv_role != "kv_both":
        problems.append('set "kv_role": "kv_both", since it stores KV and loads it')
    if cache.cache_dtype not in ("auto", str(model.dtype).removeprefix("torch.")):
        problems.append("set --kv-cache-dtype auto, since it needs KV in the model's dtype")
    if parallel.world_size * parallel.data_parallel_size > 1:
        problems.append("leave out tensor, pipeline and data parallelism; it runs on one device")
    if parallel.use_ubatching:
        problems.append("leave out --enable-dbo and --ubatch-size, which split a batch")
    if config.speculative_config:
        problems.append("leave out --speculative-config, since it has no KV for a drafter")
    if config.weight_transfer_config:
        problems.append("leave out --weight-transfer-config, since cached KV would outlive weights")
    if model.skip_tokenizer_init:
        problems.append("leave out --skip-tokenizer-init, since repair reads the tokens' text")
    if fusions.fuse_rope_kvcache or fusions.fuse_qk_norm_rope_kvcache:
        problems.append("turn off fuse_rope_kvcache and fuse_qk_norm_rope_kvcache, which hide KV")
    if _hides_kv_in_graphs(config.compilation_config):
        problems.append(
            "use piecewise CUDA graphs for prefill, with neither use_inductor_graph_partition nor "
            "VLLM_USE_BREAKABLE_CUDAGRAPH, since it must see KV being written"
        )
    if config.attention_config.use_non_causal:
        problems.append("turn off use_non_causal, since only causal KV can be reused")
    if model.runner_type != "generate" or model.is_multimodal_model or model.is_encoder_decoder:
        problems.append("leave it out for this model, which is not a decoder of text alone")
    if problems:
        raise OptionError("to use KVBoostConnector, " + "; and ".join(problems))


def _hides_kv_in_graphs(compilation: Any) -> bool:
    prefill_mode = compilation.cudagraph_mode.mixed_mode().name
    is_split = compilation.splitting_ops_contain_kv_cache_update()
    is_hidden = vllm.envs.VLLM_USE_BREAKABLE_CUDAGRAPH or not is_split
    return bool(prefill_mode == "FULL" or (prefill_mode == "PIECEWISE" and is_hidden))


def _attention_layers(model: nn.Module, kv_cache_config: Any) -> list[Any]:
    """Return the model's attention layers, or raise `ModelError` unless they are all plain ones."""
    layers: list[Any] = [module for module in model.modules() if type(module) is Attention]
    cached = [name for group in kv_cache_config.kv_cache_groups for name in group.layer_names]
    unsupported = {
        "layers with latent, chunked or recurrent state": not layers
        or len(kv_cache_config.kv_cache_groups) > 1
        or sorted(cached) != sorted(x.layer_name for x in layers),
        "sliding windows": any(x.sliding_window for x in layers),
        "attention sinks": any(x.has_sink for x in layers),
        "ALiBi": any(getattr(x.impl, "alibi_slopes", None) is not None for x in layers),
        "heads of several sizes": len({(x.num_kv_heads, x.head_size) for x in layers}) > 1
        or any(x.head_size != x.head_size_v for x in layers),
    }
    if found := [feature for feature, is_present in unsupported.items() if is_present]:
        raise ModelError(
            f"KVBoostConnector cannot serve a model with {found[0]}; leave out "
            "--kv-transfer-config, or use `kvboost serve`"
        )
    if any(x.kv_cache_torch_dtype != x.dtype for x in layers):
        dtype = str(layers[0].dtype).removeprefix("torch.")
        raise OptionError(
            f"KVBoostConnector cannot hold quantized KV; set --kv-cache-dtype {dtype}"
        )
    if any(x.attn_backend.forward_includes_kv_cache_update for x in layers):
        raise OptionError(
            f"KVBoostConnector cannot see the KV of the {layers[0].attn_backend.get_name()} back "
            "end; choose FLASH_ATTN, FLASHINFER or TRITON_ATTN with --attention-backend"
        )
    return layers


def _fingerprint(config: Any, runner: RepairRunner) -> bytes:
    """Name the model and its arithmetic in the keys of stored KV.

    It hashes the checkpoint's files, because vLLM may have repacked and freed the weights.
    """
    model, load = config.model_config, config.load_config
    hub = Options(revision=model.revision, cache_dir=load.download_dir)
    folder = folder_of(model.model, hub) or Path(model.model)
    files = settings.weight_files(folder)
    is_from_files = load.load_format in ("auto", "hf", "safetensors", "pt", "gguf")
    if not files or not is_from_files:
        raise OptionError(
            "KVBoostConnector names stored KV by the model's files, but these weights come from "
            "elsewhere; leave out disk_cache_dir and remote_cache"
        )
    facts = {
        k: x for k, x in runner.config.to_dict().items() if not k.startswith(("_", "transformers"))
    }
    # vLLM chooses LongRoPE's frequencies by `max_model_len`.
    length = model.max_model_len if "longrope" in str(facts.get("rope_parameters")) else 0
    lora = config.lora_config and (config.lora_config.target_modules, config.lora_config.lora_dtype)
    arithmetic = runner.device.type, model.dtype, model.quantization, model.quantization_config
    described = repr((json.dumps(facts, sort_keys=True, default=str), arithmetic, length, lora))
    return b"vllm " + sha256(settings.hash_files(files) + described.encode()).digest()
