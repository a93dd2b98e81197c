"""What vLLM's scheduler process and its worker tell each other, once in each step.

A ticket names one prefill of one request. A request that is preempted gets a new one.
"""

from dataclasses import dataclass, field

from kvboost.options import GenerationMode
from kvboost.results import MissReason


@dataclass(frozen=True)
class Prompt:
    """The tokens that a request must prefill, and what its KV may be shared with."""

    tokens: list[int]
    mode: GenerationMode
    salt: str | None = None
    adapter: bytes | None = None  # a hash of its LoRA adapter
    reads_cache: bool = True  # False for prompt logprobs, which need every row to be computed


@dataclass(frozen=True)
class Offer:
    """The leading tokens for which the worker holds KV, and how it got that."""

    num_tokens: int = 0
    exact_tokens: int = 0
    moved_tokens: int = 0
    repaired_tokens: int = 0
    is_exact: bool = True
    miss_reason: MissReason | None = None


@dataclass(frozen=True)
class Chunk:
    """Rows of a prefill that vLLM computes in this step."""

    start: int
    end: int
    blocks: list[int]  # the request's blocks of vLLM's cache
    is_first: bool  # the offered tokens, up to `start`, must be loaded before it runs


@dataclass
class Commands:
    """From the scheduler to the worker, by ticket."""

    prompts: dict[int, Prompt] = field(default_factory=dict)
    chunks: dict[int, Chunk] = field(default_factory=dict)
    released: list[int] = field(default_factory=list)
    resets: bool = False


@dataclass
class Replies:
    """From the worker to the scheduler, by ticket."""

    offers: dict[int, Offer] = field(default_factory=dict)
    failed_loads: list[int] = field(default_factory=list)
