"""RoPE scaling that depends on a sequence's length, which limits where its KV can be reused."""

import sys
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from kvboost.arrays import Ints


@dataclass(frozen=True)
class RopeScaling:
    """How a model's RoPE frequencies change once a sequence is longer than `threshold` tokens.

    LongRoPE switches to a second set of frequencies, so a sequence that grows past the threshold
    is prefilled again. Dynamic NTK scaling has a set for every length: one for the prompt, and
    one for each generated token.
    """

    threshold: int = sys.maxsize
    dynamic: bool = False
    factor: float = 1  # the model's context length over `max_position_embeddings`

    @classmethod
    def of(cls, config: Any) -> Self:
        """Read the scaling from a `transformers` config."""
        given = getattr(config, "rope_parameters", None) or {}
        for each in [given] if "rope_type" in given else filter(None, given.values()):
            kind = each.get("rope_type", "") if isinstance(each, dict) else ""
            if "dynamic" in kind:
                return cls(config.max_position_embeddings, True, each.get("factor") or 1)
            if kind == "longrope":
                return cls(each["original_max_position_embeddings"])
        return cls()

    def rope_length(self, prompt_length: int, sequence_length: int) -> int:
        """Return the RoPE scaling length of a sequence's prompt, or 0 if it is not scaled.

        KV can be reused only under the same RoPE scaling length.
        """
        if self.dynamic:
            return prompt_length if prompt_length > self.threshold else 0
        return self.threshold + 1 if sequence_length > self.threshold else 0

    def cacheable_length(self, rope_length: int) -> int:
        """Return how many leading positions share the frequencies of `rope_length`."""
        return max(rope_length, self.threshold) if self.dynamic else sys.maxsize

    def lengths(self, rope_length: int, positions: Ints) -> Ints:
        """Return the RoPE scaling length of each position."""
        grown = positions + 1 if self.dynamic else np.zeros_like(positions)
        return np.maximum(rope_length, np.where(grown > self.threshold, grown, 0))
