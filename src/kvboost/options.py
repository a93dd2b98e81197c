"""Engine and generation options, defined once for Python, the command line and the environment."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Self

from kvboost import checks, option_checks
from kvboost.errors import OptionError
from kvboost.option_fields import DefaultInt, ValidatedOptions, option

DEFAULT_MODEL = "TinyLlama/TinyLlama-1.1B-Chat-v1.0"
CONSTRAINTS = "json_schema", "regex", "choice", "grammar"  # the options for structured output


class GenerationMode(StrEnum):
    """How a request uses the KV cache."""

    BASELINE = "baseline"  # neither reads nor writes the cache
    PREFIX_CACHE = "prefix_cache"  # prefix caching: reuses exact prefixes only
    CHUNK_KV_REUSE = "chunk_kv_reuse"  # also reuses moved text


class RecomputeStrategy(StrEnum):
    """How the moved tokens to repair (recompute in their new context) are chosen.

    A seam is the start of a moved span, where the preceding text differs from when it was cached.
    """

    AUTO = "auto"  # seams, then the tokens that the question attends to most
    SELECTIVE = "selective"  # seams, then the tokens whose KV deviates most at an early layer
    CACHEBLEND = "cacheblend"  # the tokens whose KV deviates most at an early layer
    NONE = "none"  # RoPE rotation only; nothing is recomputed


class ChunkStrategy(StrEnum):
    """Where cached text is split into chunks, the unit of eviction."""

    FIXED = "fixed"  # every `chunk_size` tokens
    SEMANTIC = "semantic"  # at the last sentence or paragraph end within `chunk_size`
    DOCUMENT = "document"  # one chunk for all the new tokens of a prompt or an output
    ADAPTIVE = "adaptive"  # as fixed, and also where texts are seen to diverge


class Eviction(StrEnum):
    """The policy that ranks cached chunks for eviction."""

    AUTO = "auto"  # by hit count, age, size and the cost to recompute
    LRU = "lru"
    FREQUENCY = "frequency"  # by hit count and age
    IMPORTANCE = "importance"  # by the norm of the keys, and age


class Speculation(StrEnum):
    """The source of draft tokens for speculative decoding."""

    AUTO = "auto"  # the n-gram proposer, and the draft model if there is one
    OFF = "off"
    LOOKUP = "lookup"  # n-gram matches in the sequence so far and in the namespace's cached text
    DRAFT = "draft"  # the draft model only


@dataclass(frozen=True)
class Options(ValidatedOptions):
    """Engine options, fixed when the engine is created."""

    strict: bool | None = option(
        None,
        bool,
        checks.flag,
        "Reject a model whose cached KV cannot be moved to new positions. Default: such a model "
        "runs with prefix caching only, after one warning.",
    )
    device: str | None = option(
        None,
        str,
        option_checks.device,
        "Device to run on: cpu, mps, cuda or cuda:N. Default: CUDA if it is present, or else the "
        "CPU. A Mac without the C kernels uses MPS.",
    )
    dtype: str | None = option(
        None,
        str,
        option_checks.dtype,
        "Data type of the weights: float32, bfloat16 or float16. float32 also applies to the KV "
        "cache and activations. Default: the checkpoint's.",
    )
    chunk_size: int = option(
        128,
        int,
        checks.integer(1, 1 << 20),
        "Tokens per chunk, the unit in which the KV cache is stored and evicted.",
    )
    chunk_strategy: ChunkStrategy = option(  # noqa: RUF009
        ChunkStrategy.FIXED,
        str,
        checks.one_of(ChunkStrategy),
        "Where chunks end: fixed (every chunk size), semantic (at sentence ends), document (one "
        "per prompt or output) or adaptive (as fixed, and where prompts diverge).",
    )
    max_cache_bytes: int | None = option(
        None,
        str,
        checks.size,
        "Size of the KV pool, which holds the KV of running requests and of cached text, such as "
        "4GiB. Default: a quarter of free memory.",
    )
    max_chunks: int | None = option(
        None, int, checks.integer(1), "Maximum number of cached chunks. Default: no limit."
    )
    eviction: Eviction = option(  # noqa: RUF009
        Eviction.AUTO,
        str,
        checks.one_of(Eviction),
        "Eviction policy of the KV pool: auto (hits, age, size and recompute cost), lru, "
        "frequency or importance (key norms).",
    )
    kv_cache_bits: int = option(
        16,
        int,
        option_checks.kv_bits,
        "Bits per KV value in the host, disk and remote tiers: 16, or 8 or 4 for lossy "
        "quantization. The KV pool itself is not quantized.",
    )
    max_host_bytes: int | None = option(
        None,
        str,
        checks.size,
        "Size of the host memory tier for chunks evicted from the KV pool, in addition to the "
        "pool's own memory. Default: a quarter of free memory with CUDA, otherwise none.",
    )
    disk_cache_dir: str | None = option(
        None,
        str,
        option_checks.folder,
        "Folder of the disk tier, which keeps cached KV across restarts.",
    )
    max_disk_bytes: int | None = option(
        None,
        str,
        checks.size,
        "Size limit of the disk tier. Default: a quarter of the free disk space.",
    )
    remote_cache: str | None = option(
        None,
        str,
        option_checks.remote_url,
        "URL of a remote tier that engines share: valkey://, redis:// or s3://.",
        secret=True,
    )
    remote_ttl: float = option(
        604_800, float, checks.seconds, "Seconds that a chunk stays in the remote tier."
    )
    weight_budget: int | None = option(
        None,
        str,
        checks.size,
        "Device memory for weights, such as 2GiB. Layers that do not fit are offloaded and "
        "streamed in for each forward pass.",
    )
    kv_budget: int | None = option(
        None,
        str,
        checks.size,
        "Device memory for KV, such as 1GiB. The rest of the KV pool is offloaded to host "
        "memory, or to disk when running on a CPU.",
    )
    spill_dir: str | None = option(
        None,
        str,
        option_checks.folder,
        "Folder for offloaded weights and KV when running on a CPU. Default: ~/.cache.",
    )
    speculation: Speculation = option(  # noqa: RUF009
        Speculation.AUTO,
        str,
        checks.one_of(Speculation),
        "Source of draft tokens for speculative decoding: lookup (n-gram proposer), draft (the "
        "draft model), auto (lookup, plus the draft model if set) or off.",
    )
    draft_model: str | None = option(
        None,
        str,
        option_checks.model,
        "Small model that proposes draft tokens. It must have the main model's vocabulary.",
    )
    tensor_parallel: int = option(
        1,
        int,
        checks.integer(1, 64),
        "Number of devices to shard the model across with tensor parallelism.",
    )
    max_step_tokens: int = option(
        DefaultInt(512),
        int,
        checks.integer(1),
        "Maximum number of tokens in one forward pass. Longer prompts are prefilled over several "
        "steps. With CUDA, the default is raised to suit the speed that is measured at load.",
    )
    batch_window_ms: float = option(
        0.0,
        float,
        checks.number("from 0 to 10000", lambda x: 0 <= x <= 10_000),
        "Milliseconds that an idle engine waits for more requests to batch into the first "
        "forward pass.",
    )
    recompute_strategy: RecomputeStrategy = option(  # noqa: RUF009
        RecomputeStrategy.AUTO,
        str,
        checks.one_of(RecomputeStrategy),
        "How to choose the moved tokens (cached KV reused at a new position) to recompute: auto, "
        "selective, cacheblend or none (RoPE rotation only).",
    )
    recompute_overlap: int = option(
        16,
        int,
        checks.integer(0),
        "Maximum number of tokens recomputed at each seam, the start of a span of moved tokens.",
    )
    recompute_ratio: float = option(
        0.15,
        float,
        checks.fraction,
        "Fraction of moved tokens to recompute, including those at seams. The auto strategy adds "
        "to it for look-alike records and for text that was cached alone.",
    )
    heal: bool = option(
        False,
        bool,
        checks.flag,
        "Recompute prompts that used moved KV in the background, so that their next turns are "
        "exact. Default: on in serve and chat, otherwise off.",
    )
    audit_rate: float = option(
        0.0,
        float,
        checks.fraction,
        "Fraction of approximate outputs to compare with a full prefill while idle.",
    )
    revision: str | None = option(
        None, str, checks.text, "Branch, tag or commit of the model on the Hugging Face Hub."
    )
    token: str | bool | None = option(
        None,
        str,
        option_checks.token,
        "Hugging Face access token, for gated or private models.",
        secret=True,
    )
    trust_remote_code: bool = option(
        False, bool, checks.flag, "Allow code from the model's repository to run."
    )
    cache_dir: str | None = option(
        None,
        str,
        option_checks.folder,
        "Folder for models downloaded from the Hub; not for KV, which goes to --disk-cache-dir. "
        "Default: the Hugging Face cache.",
    )
    local_files_only: bool = option(
        False, bool, checks.flag, "Use only files that are already downloaded."
    )
    force_download: bool = option(
        False, bool, checks.flag, "Download the model's files again, even if they are cached."
    )
    subfolder: str | None = option(
        None,
        str,
        option_checks.subfolder,
        "Subfolder of the repository or folder that holds the model.",
    )
    variant: str | None = option(
        None, str, checks.text, "Variant of the weight files: fp16 for model.fp16.safetensors."
    )
    use_safetensors: bool | None = option(
        None,
        bool,
        checks.flag,
        "Load only safetensors weights. Default: those if there are any, otherwise .bin files.",
    )
    gguf_file: str | None = option(
        None,
        str,
        checks.text,
        "Name of the GGUF file to load from the model's repository or folder.",
    )
    special_tokens_in_messages: bool = option(
        False,
        bool,
        checks.flag,
        "Tokenize control tokens that user and tool messages spell out as the real tokens. By "
        "default they stay text, so that a message cannot open a turn.",
    )
    hybrid_moved_text: bool = option(
        False,
        bool,
        checks.flag,
        "Reuse text at new positions in a model with recurrent layers too. The loss has not been "
        "measured on a real model, so check it with `kvboost audit`.",
    )
    calibration: str | None = option(
        None,
        str,
        option_checks.file,
        "File from `kvboost calibrate`. It corrects requests that use moved KV, so that a lower "
        "--recompute-ratio is enough. Exact requests do not change.",
    )
    max_model_len: int | None = option(
        None,
        int,
        checks.integer(1),
        "Maximum number of tokens in a prompt and its output. Default: the model's context length.",
    )
    cuda_graphs: bool = option(
        True,
        bool,
        checks.flag,
        "With CUDA, run decoding and short prefills as CUDA graphs, which are captured at load.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tensor_parallel > 1 and (self.weight_budget or self.kv_budget):
            raise OptionError("tensor_parallel cannot be used with weight_budget or kv_budget")
        if self.tensor_parallel > 1 and self.calibration:
            raise OptionError("tensor_parallel cannot be used with a calibration")
        if self.speculation is Speculation.DRAFT and not self.draft_model:
            raise OptionError("speculation is draft, which needs a draft_model; set one")
        if self.draft_model and self.speculation in (Speculation.OFF, Speculation.LOOKUP):
            raise OptionError(
                f"with a draft_model, speculation must be auto or draft, not {self.speculation}"
            )

    @classmethod
    def resolve(cls, explicit: Mapping[str, Any]) -> Self:
        """Merge explicit options over `KVBOOST_*` variables, and those over the defaults."""
        return cls.named(cls.with_environment(explicit))


@dataclass(frozen=True)
class Generation(ValidatedOptions):
    """Per-request options: sampling parameters, stop conditions and cache use."""

    max_new_tokens: int = option(
        64, int, checks.integer(1), "Maximum number of tokens to generate."
    )
    mode: GenerationMode = option(  # noqa: RUF009
        GenerationMode.CHUNK_KV_REUSE,
        str,
        checks.one_of(GenerationMode),
        "Cache mode: baseline (no cache), prefix_cache (exact prefixes only) or chunk_kv_reuse "
        "(also reuses text cached at other positions, which is approximate).",
    )
    temperature: float = option(
        1.0,
        float,
        checks.number("of at least 0", lambda x: x >= 0),
        "Sampling temperature, used only when sampling is on. 0 means greedy decoding.",
    )
    do_sample: bool = option(
        False, bool, checks.flag, "Sample tokens instead of decoding greedily."
    )
    top_p: float = option(
        1.0,
        float,
        checks.fraction,
        "Sample from the most likely tokens whose probabilities add up to this value.",
    )
    top_k: int = option(
        0, int, checks.integer(0), "Sample from this many most likely tokens. 0 means all tokens."
    )
    min_p: float = option(
        0.0,
        float,
        checks.fraction,
        "Exclude tokens whose probability is below this fraction of the top token's.",
    )
    repetition_penalty: float = option(
        1.0,
        float,
        checks.number("from 0.01 to 100", lambda x: 0.01 <= x <= 100),
        "Penalty on tokens already in the prompt or output. Values above 1 discourage repetition.",
    )
    presence_penalty: float = option(
        0.0,
        float,
        option_checks.penalty,
        "Amount subtracted from the logit of each token that is already in the output.",
    )
    frequency_penalty: float = option(
        0.0,
        float,
        option_checks.penalty,
        "Amount subtracted from a token's logit for each time it occurs in the output.",
    )
    logit_bias: tuple[tuple[int, float], ...] = option(
        (),
        str,
        option_checks.logit_bias,
        'JSON map from token id to a value added to its logit, as in {"42": -100}.',
    )
    json_schema: str | None = option(
        None, str, checks.json_object, "JSON schema that the output must match (structured output)."
    )
    logprobs: int | None = option(
        None,
        int,
        option_checks.logprob_count,
        "Return the logprob of each output token, and of this many most likely tokens at each "
        "position.",
    )
    prompt_logprobs: int | None = option(
        None,
        int,
        option_checks.logprob_count,
        "Return the logprob of each prompt token, and of this many most likely tokens at each "
        "position. This forces a full prefill.",
    )
    keep_tokens: int = option(
        0,
        int,
        checks.integer(0),
        "Number of leading prompt tokens whose KV is evicted last, for --keep-seconds.",
    )
    keep_seconds: float = option(
        300.0, float, checks.seconds, "Seconds for which the kept prompt tokens are evicted last."
    )
    seed: int | None = option(
        None, int, checks.integer(0, 2**64 - 1), "Random seed that makes sampling reproducible."
    )
    stop: tuple[str, ...] = option(
        (),
        list[str],
        checks.texts,
        "Stop string: the output ends just before it. Repeatable.",
    )
    ignore_eos: bool = option(
        False, bool, checks.flag, "Keep generating after the end-of-sequence token."
    )
    cache_salt: str | None = option(
        None,
        str,
        checks.text,
        "Cache namespace. Requests with different salts never share each other's KV.",
        secret=True,
    )
    adapter: str | None = option(None, str, checks.text, "LoRA adapter to apply to the request.")
    regex: str | None = option(
        None, str, checks.text, "Regular expression that the whole output must match."
    )
    choice: tuple[str, ...] = option(
        (), list[str], checks.texts, "An allowed output. The reply is one of them. Repeatable."
    )
    grammar: str | None = option(
        None, str, checks.text, "Grammar that the output must follow, in Lark or GBNF syntax."
    )
    priority: int = option(
        0,
        int,
        checks.integer(-(2**63), 2**63 - 1),
        "Requests with lower values are admitted first and preempted last.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(names := list(self.constraints)) > 1:
            raise OptionError(f"{' and '.join(names)} cannot be used together; give one")

    @property
    def constraints(self) -> dict[str, Any]:
        """The structured output option that is set, if any, under its name."""
        values = {name: getattr(self, name) for name in CONSTRAINTS}
        return {name: value for name, value in values.items() if value not in (None, ())}

    @property
    def samples(self) -> bool:
        """Whether tokens are sampled rather than decoded greedily."""
        return self.do_sample and self.temperature > 0
