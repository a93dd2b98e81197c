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
class Load:
    """Copies an offer's KV into vLLM's cache. The request runs only once that has succeeded."""

    request_id: str
    blocks: list[int]


@dataclass(frozen=True)
class Capture:
    """Copies into the pool the KV of the prompt's rows that vLLM computes in this step."""

    start: int
    end: int
    blocks: list[int]  # the request's blocks of vLLM's cache


@dataclass
class Commands:
    """From the scheduler to the worker, by ticket."""

    prompts: dict[int, Prompt] = field(default_factory=dict)
    loads: dict[int, Load] = field(default_factory=dict)
    captures: dict[int, Capture] = field(default_factory=dict)
    released: list[int] = field(default_factory=list)
    empties_cache: bool = False


@dataclass
class Replies:
    """From the worker to the scheduler."""

    offers: dict[int, Offer] = field(default_factory=dict)  # by ticket
    loads: dict[str, bool] = field(default_factory=dict)  # whether each succeeded, by request id
