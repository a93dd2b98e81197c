"""Every option, defined once for Python, the command line and the environment."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from enum import StrEnum
from typing import Any, Self
from urllib.parse import urlsplit

from kvboost import checks
from kvboost.checks import Check, Must, checked
from kvboost.errors import OptionError

DEFAULT_MODEL = "TinyLlama/TinyLlama-1.1B-Chat-v1.0"
MOST_LOGPROBS = 20


class GenerationMode(StrEnum):
    BASELINE = "baseline"  # neither reads nor writes the cache
    PREFIX_CACHE = "prefix_cache"  # reuses exact prefixes only
    CHUNK_KV_REUSE = "chunk_kv_reuse"  # also reuses moved text


class RecomputeStrategy(StrEnum):
    AUTO = "auto"  # seams, and what the question attends to
    SELECTIVE = "selective"  # seams, and what deviates at an early layer
    CACHEBLEND = "cacheblend"  # what deviates at an early layer
    NONE = "none"  # rotation only


class ChunkStrategy(StrEnum):
    FIXED = "fixed"  # every `chunk_size` tokens
    SEMANTIC = "semantic"  # at the last sentence or paragraph end within `chunk_size`
    DOCUMENT = "document"  # one chunk for all that is new in a prompt or a reply
    ADAPTIVE = "adaptive"  # as fixed, and also where texts are seen to diverge


class Eviction(StrEnum):
    AUTO = "auto"  # by uses, age, size and the cost to recompute
    LRU = "lru"
    FREQUENCY = "frequency"  # by uses and age
    IMPORTANCE = "importance"  # by the norm of the keys, and age


class Speculation(StrEnum):
    AUTO = "auto"  # lookup, and the draft model if there is one
    OFF = "off"
    LOOKUP = "lookup"  # in the text so far, and in the namespace's cached text
    DRAFT = "draft"  # by the draft model alone


REMOTE_SCHEMES = ("valkey", "valkeys", "redis", "rediss", "s3")


def _option(default: Any, kind: type, check: Check, help: str, *, secret: bool = False) -> Any:
    """`kind` is what a flag's or a variable's text is read as."""
    metadata = {"kind": kind, "check": check, "help": help, "secret": secret}
    return field(default=default, metadata=metadata, repr=not secret)


def _device(value: Any) -> str:
    if re.fullmatch(r"cpu|mps|cuda(:\d{1,3})?|mps:0", str(value)):
        return str(value)
    raise Must("cpu, mps, cuda or cuda:N")


def _dtype(value: Any) -> Any:
    return checks.one_of(["float32", "bfloat16", "float16"])(str(value).removeprefix("torch."))


def _token(value: Any) -> str | bool:
    return value if isinstance(value, bool) else checks.text(value)


def _bits(value: Any) -> int:
    if type(value) is int and value in (16, 8, 4):
        return value
    raise Must("16, 8 or 4")


def _folder(value: Any) -> str:
    path = os.fspath(value) if isinstance(value, str | os.PathLike) else None
    if isinstance(path, str) and path and "\0" not in path:
        return path
    raise Must("the path of a folder")


def _model(value: Any) -> str:
    with suppress(Must):
        return _folder(value)
    raise Must("a model's name or path")


def _remote(value: Any) -> str:
    with suppress(ValueError):
        url = urlsplit(checks.text(value))
        if url.scheme in REMOTE_SCHEMES and url.hostname and url.port != 0:
            return str(value)
    raise Must(f"a URL with a host or a bucket, and one of the schemes {', '.join(REMOTE_SCHEMES)}")


_penalty = checks.number("from -2 to 2", lambda x: -2 <= x <= 2)


def _top(value: Any) -> int | None:
    """True asks for no tokens beside the chosen one."""
    if isinstance(value, bool):
        return 0 if value else None
    return int(checks.whole(0, MOST_LOGPROBS)(value))


def _bias(value: Any) -> tuple[tuple[int, float], ...]:
    token, amount = checks.whole(0), checks.number("", lambda x: abs(x) <= 100)
    with suppress(Must, TypeError, ValueError, RecursionError):
        pairs = dict(json.loads(value) if isinstance(value, str) else value).items()
        return tuple((token(int(k) if isinstance(k, str) else k), amount(v)) for k, v in pairs)
    raise Must("a mapping from token ids to numbers from -100 to 100")


def _checked(name: str, value: Any, option: Any) -> Any:
    return checked(name, value, option.metadata["check"], secret=option.metadata["secret"])


class _Checked:
    """A dataclass of `_option` fields. None stands for the default."""

    __dataclass_fields__: Any

    def __post_init__(self) -> None:
        for name, each in self.__dataclass_fields__.items():
            value = getattr(self, name)
            value = each.default if value is None else _checked(name, value, each)
            object.__setattr__(self, name, value)

    @classmethod
    def named(cls, values: Mapping[str, Any]) -> Self:
        for name in values:
            if name not in cls.__dataclass_fields__:
                raise _unknown(name, cls.__dataclass_fields__)
        return cls(**values)


@dataclass(frozen=True)
class Options(_Checked):
    """How an engine is set up."""

    strict: bool = _option(
        True, bool, checks.flag, "Refuse a model in which text cannot be moved. Default: yes."
    )
    device: str | None = _option(None, str, _device, "cpu, cuda or mps. Default: the best present.")
    dtype: str | None = _option(
        None,
        str,
        _dtype,
        "Of the weights. Default: the checkpoint's. float32 makes KV and activations so too.",
    )
    chunk_size: int = _option(128, int, checks.whole(1, 1 << 20), "Tokens in a unit of eviction.")
    chunk_strategy: ChunkStrategy = _option(  # noqa: RUF009
        ChunkStrategy.FIXED,
        str,
        checks.one_of(ChunkStrategy),
        "Where chunks end: fixed, semantic, document or adaptive.",
    )
    max_cache_bytes: int | None = _option(
        None, str, checks.size, "Limit on all KV, such as 4GiB. Default: a quarter of free memory."
    )
    max_chunks: int | None = _option(None, int, checks.whole(1), "Limit on cached chunks.")
    eviction: Eviction = _option(  # noqa: RUF009
        Eviction.AUTO,
        str,
        checks.one_of(Eviction),
        "Which chunks leave the pool first: auto, lru, frequency or importance.",
    )
    kv_cache_bits: int = _option(16, int, _bits, "Of KV below the pool: 16, or lossy 8 or 4.")
    max_host_bytes: int | None = _option(
        None, str, checks.size, "Host memory for chunks that leave the pool, beside the pool's own."
    )
    disk_cache_dir: str | None = _option(None, str, _folder, "Keep chunks in this folder too.")
    max_disk_bytes: int | None = _option(
        None, str, checks.size, "Limit on that folder. Default: a quarter of the free disk."
    )
    remote_cache: str | None = _option(
        None, str, _remote, "Share chunks at a valkey://, redis:// or s3:// URL.", secret=True
    )
    remote_ttl: float = _option(
        604_800, float, checks.seconds, "Seconds that a chunk stays in the remote store."
    )
    weight_budget: int | None = _option(
        None, str, checks.size, "Weights kept on the device. The other layers are streamed."
    )
    kv_budget: int | None = _option(
        None, str, checks.size, "KV kept on the device. The rest spills."
    )
    spill_dir: str | None = _option(None, str, _folder, "Where a CPU spills. Default: ~/.cache.")
    speculation: Speculation = _option(  # noqa: RUF009
        Speculation.AUTO,
        str,
        checks.one_of(Speculation),
        "Where guessed tokens come from: auto, off, lookup or draft.",
    )
    draft_model: str | None = _option(None, str, _model, "A small model with the same vocabulary.")
    tensor_parallel: int = _option(1, int, checks.whole(1, 64), "Devices that share one model.")
    max_step_tokens: int = _option(512, int, checks.whole(1), "Most rows in one forward pass.")
    batch_window_ms: float = _option(
        0.0,
        float,
        checks.number("from 0 to 10000", lambda x: 0 <= x <= 10_000),
        "How long an idle engine lets a request wait for others to share its first pass.",
    )
    recompute_strategy: RecomputeStrategy = _option(  # noqa: RUF009
        RecomputeStrategy.AUTO,
        str,
        checks.one_of(RecomputeStrategy),
        "How moved text is repaired: auto, selective, cacheblend or none (rotation only).",
    )
    recompute_overlap: int = _option(16, int, checks.whole(0), "Most tokens redone per seam.")
    recompute_ratio: float = _option(
        0.15, float, checks.share, "Share of moved tokens redone in all."
    )
    heal: bool = _option(False, bool, checks.flag, "When idle, read moved text exactly.")
    audit_rate: float = _option(
        0.0, float, checks.share, "Share of approximate replies checked when idle."
    )
    revision: str | None = _option(None, str, checks.text, "The model's branch, tag or commit.")
    token: str | bool | None = _option(None, str, _token, "A Hugging Face token.", secret=True)
    trust_remote_code: bool = _option(False, bool, checks.flag, "Let the model's own code run.")
    gguf_file: str | None = _option(None, str, checks.text, "A GGUF file among the model's files.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tensor_parallel > 1 and (self.weight_budget or self.kv_budget):
            raise OptionError("tensor_parallel cannot be used with weight_budget or kv_budget")
        if self.speculation is Speculation.DRAFT and not self.draft_model:
            raise OptionError("speculation is draft, so give a draft_model too")
        if self.draft_model and self.speculation in (Speculation.OFF, Speculation.LOOKUP):
            raise OptionError(
                f"with a draft_model, speculation must be auto or draft, not {self.speculation}"
            )

    @classmethod
    def resolve(cls, given: Mapping[str, Any]) -> Self:
        """The given options, over those of `KVBOOST_*` variables, over the defaults."""
        values = dict(given)
        known = {f"KVBOOST_{each.name.upper()}": each for each in fields(cls)}
        for variable, written in os.environ.items():
            if each := known.get(variable):
                if written and values.get(each.name) is None:
                    value = _read(written, each.metadata["kind"])
                    values[each.name] = _checked(variable, value, each)
            elif variable.startswith("KVBOOST_") and get_close_matches(variable, known, 1, 0.92):
                raise _unknown(variable, known)
        return cls.named(values)


@dataclass(frozen=True)
class Generation(_Checked):
    """How one reply is generated."""

    max_new_tokens: int = _option(64, int, checks.whole(1), "Most tokens in the reply.")
    mode: GenerationMode = _option(  # noqa: RUF009
        GenerationMode.CHUNK_KV_REUSE,
        str,
        checks.one_of(GenerationMode),
        "baseline (no cache), prefix_cache (exact only) or chunk_kv_reuse (moved text too).",
    )
    temperature: float = _option(
        1.0, float, checks.number("of at least 0", lambda x: x >= 0), "When sampling. 0 is greedy."
    )
    do_sample: bool = _option(False, bool, checks.flag, "Sample, instead of taking the likeliest.")
    top_p: float = _option(
        1.0, float, checks.share, "Sample from the likeliest tokens of this mass."
    )
    top_k: int = _option(0, int, checks.whole(0), "Sample from this many tokens. 0 is all.")
    min_p: float = _option(
        0.0, float, checks.share, "Skip tokens under this share of the likeliest."
    )
    repetition_penalty: float = _option(
        1.0,
        float,
        checks.number("from 0.01 to 100", lambda x: 0.01 <= x <= 100),
        "Above 1 discourages tokens already in the text.",
    )
    presence_penalty: float = _option(
        0.0, float, _penalty, "Taken from the logit of each token that is in the reply."
    )
    frequency_penalty: float = _option(0.0, float, _penalty, "The same, for each time that it is.")
    logit_bias: tuple[tuple[int, float], ...] = _option(
        (), str, _bias, 'Added to logits, by token id, as in {"42": -100}.'
    )
    json_schema: str | None = _option(
        None, str, checks.json_object, "The reply is JSON that fits this schema."
    )
    logprobs: int | None = _option(
        None, int, _top, "Give each token's log-probability, and so many likeliest tokens."
    )
    prompt_logprobs: int | None = _option(
        None, int, _top, "The same for the prompt, which is then read in full."
    )
    keep_tokens: int = _option(
        0, int, checks.whole(0), "Evict so many of the prompt's first tokens last, for a while."
    )
    keep_seconds: float = _option(300.0, float, checks.seconds, "How long that while is.")
    seed: int | None = _option(None, int, checks.whole(0, 2**64 - 1), "Makes sampling repeatable.")
    stop: tuple[str, ...] = _option((), list[str], checks.texts, "End the reply before this text.")
    ignore_eos: bool = _option(False, bool, checks.flag, "Go on past the end-of-text token.")
    cache_salt: str | None = _option(
        None, str, checks.text, "A namespace that shares nothing with others.", secret=True
    )
    adapter: str | None = _option(None, str, checks.text, "A LoRA adapter.")

    @property
    def samples(self) -> bool:
        return self.do_sample and self.temperature > 0


def _read(written: str, kind: type) -> Any:
    """Text that is not of the kind is left as it is, for the option's check to refuse."""
    if kind is bool:
        return {"1": True, "true": True, "0": False, "false": False}.get(written.lower(), written)
    try:
        return kind(written)
    except ValueError:
        return written


def _unknown(name: str, known: Iterable[str]) -> OptionError:
    close = get_close_matches(name, known, 1, 0.75)
    advice = f"did you mean {close[0]}?" if close else f"the options are {', '.join(known)}"
    return OptionError(f"unknown option {name!r}; {advice}")
