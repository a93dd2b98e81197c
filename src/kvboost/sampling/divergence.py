"""The KL divergence between two next-token distributions."""

from torch import Tensor


def divergence(reference: Tensor, other: Tensor) -> float:  # logits: [vocab]
    """Return KL(reference || other), in nats."""
    p, q = reference.double().log_softmax(-1), other.double().log_softmax(-1)
    return max(0.0, float((p.exp() * (p - q)).nansum()))
