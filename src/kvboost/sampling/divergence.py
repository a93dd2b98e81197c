"""The KL divergence between next-token distributions."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

TOP_TOKENS = 256
TINY = 1e-12  # a probability below which float32 logits say nothing


def divergence(reference: Tensor, other: Tensor) -> float:  # logits: [vocab]
    """Return KL(reference || other), in nats."""
    p, q = reference.double().log_softmax(-1), other.double().log_softmax(-1)
    return max(0.0, float((p.exp() * (p - q)).nansum()))


@dataclass(frozen=True)
class Agreement:
    """How one reply's distributions compare with the reference's, given the same tokens."""

    divergence: float  # the mean KL over the reply's tokens, in nats
    same_top_token: float  # the fraction of positions with the same most likely token


@dataclass(frozen=True)
class Distributions:
    """The reference's distribution at each position of a reply, small enough to keep many.

    All but the `TOP_TOKENS` likeliest tokens count as one, which can only lower a KL divergence.
    """

    tokens: Tensor  # [positions, top], likeliest first
    logprobs: Tensor

    @classmethod
    def of(cls, logits: Tensor) -> Self:  # [positions, vocab]
        top = logits.double().log_softmax(-1).topk(min(TOP_TOKENS, logits.shape[-1]))
        return cls(top.indices, top.values)

    def divergences(self, logits: Tensor) -> Tensor:  # [positions, vocab] to [positions]
        """Return the KL divergence of `logits` from these at each position. It has a gradient."""
        p, q = map(
            _with_rest, (self.logprobs, logits.double().log_softmax(-1).gather(1, self.tokens))
        )
        return (p.exp() * (p - q)).nansum(-1)

    def agreement(self, logits: Tensor) -> Agreement:
        is_top = logits.gather(1, self.tokens[:, :1])[:, 0] == logits.amax(-1)
        mean = max(0.0, float(self.divergences(logits).mean()))
        return Agreement(mean, float(is_top.double().mean()))


def _with_rest(logprobs: Tensor) -> Tensor:
    rest = (1 - logprobs.exp().sum(-1, keepdim=True)).clamp(min=TINY)
    return torch.cat([logprobs, rest.log()], -1)
