"""The keyword arguments of the API, for editors and type checkers. `options` describes each.

None selects the default. A test keeps these names equal to those of the options.
"""

import os
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

import torch


class EngineKeywords(TypedDict, total=False):
    """The fields of `options.Options`."""

    strict: bool | None
    device: str | torch.device | None
    dtype: str | torch.dtype | None
    chunk_size: int | None
    chunk_strategy: str | None
    max_cache_bytes: int | float | str | None
    max_chunks: int | None
    eviction: str | None
    kv_cache_bits: int | None
    max_host_bytes: int | float | str | None
    disk_cache_dir: str | os.PathLike[str] | None
    max_disk_bytes: int | float | str | None
    remote_cache: str | None
    remote_ttl: float | None
    weight_budget: int | float | str | None
    kv_budget: int | float | str | None
    spill_dir: str | os.PathLike[str] | None
    speculation: str | None
    draft_model: str | os.PathLike[str] | None
    tensor_parallel: int | None
    max_step_tokens: int | None
    batch_window_ms: float | None
    recompute_strategy: str | None
    recompute_overlap: int | None
    recompute_ratio: float | None
    heal: bool | None
    audit_rate: float | None
    revision: str | None
    token: str | bool | None
    trust_remote_code: bool | None
    cache_dir: str | os.PathLike[str] | None
    local_files_only: bool | None
    force_download: bool | None
    subfolder: str | None
    variant: str | None
    use_safetensors: bool | None
    gguf_file: str | None
    special_tokens_in_messages: bool | None
    hybrid_moved_text: bool | None
    calibration: str | os.PathLike[str] | None
    max_model_len: int | None
    cuda_graphs: bool | None


class LoaderKeywords(EngineKeywords, total=False):
    """Those, and the arguments of `transformers` that `from_pretrained` translates or ignores."""

    torch_dtype: str | torch.dtype | None
    device_map: str | int | torch.device | Mapping[str, Any] | None
    use_auth_token: str | bool | None
    attn_implementation: str | None
    experts_implementation: str | None
    low_cpu_mem_usage: bool | None
    resume_download: bool | None
    use_cache: bool | None
    use_fast: bool | None
    use_kernels: bool | None
    weights_only: bool | None


class GenerateKeywords(TypedDict, total=False):
    """The fields of `options.Generation` that are not named arguments, and the chat options."""

    top_p: float | None
    top_k: int | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | Mapping[str, float] | str | None
    json_schema: Mapping[str, Any] | str | None
    logprobs: int | None
    prompt_logprobs: int | None
    keep_tokens: int | None
    keep_seconds: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool | None
    cache_salt: str | None
    adapter: str | None
    regex: str | None
    choice: Sequence[str] | None
    grammar: str | None
    priority: int | None
    tools: Sequence[Any] | None
    chat_template_kwargs: Mapping[str, Any] | None
    continue_final_message: bool | None
