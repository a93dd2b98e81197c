"""How far one prediction is from another."""

from torch import Tensor


def divergence(full: Tensor, other: Tensor) -> float:  # logits: [vocabulary]
    """KL(full || other), in nats."""
    p, q = full.double().log_softmax(-1), other.double().log_softmax(-1)
    return max(0.0, float((p.exp() * (p - q)).nansum()))
