"""The reference kernels of recurrent layers: short convolutions and linear attention."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from kvboost.kernels.layout import Layout

CHUNK_ROWS = 64  # the chunk length of chunked linear attention

# Takes rows of one sequence and the state before them. Returns their outputs and the new state.
Advance = Callable[[slice, Tensor], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class RecurrenceParams:
    """The parameters of one layer's linear attention."""

    scale: float  # of the queries
    delta_rule: bool  # as in Gated DeltaNet. Without it, the recurrence is that of Mamba-2
    normalizes: bool  # queries and keys are scaled to a length of 1 first


def scan(advance: Advance, states: Tensor, layout: Layout) -> Tensor:  # [states, ...]
    """Run each sequence's rows from its source state, and write the states that it asks for."""
    outputs, (sequences, targets) = [], layout.state_rows
    for first, end, source in sequences.tolist():
        state = torch.zeros_like(states[0]) if source < 0 else states[source]
        stops = first + 1 + np.flatnonzero(targets[first:end] >= 0)
        start = first
        for stop in sorted({*stops.tolist(), *range(first + CHUNK_ROWS, end, CHUNK_ROWS), end}):
            out, state = advance(slice(start, stop), state)
            outputs.append(out)
            if (target := int(targets[stop - 1])) >= 0:
                states[target] = state
            start = stop
    return torch.cat(outputs)


def convolve_chunk(
    x: Tensor,  # [rows, channels]
    weight: Tensor,  # [taps, channels]
    state: Tensor,  # [taps - 1, channels]: the inputs before these
) -> tuple[Tensor, Tensor]:
    inputs = torch.cat([state, x])
    return (inputs.unfold(0, len(weight), 1) * weight.T).sum(-1), inputs[len(x) :]


def recur_chunk(
    q: Tensor,  # [rows, key heads, key_dim]
    k: Tensor,
    v: Tensor,  # [rows, heads, value_dim]
    log_decay: Tensor,  # [rows, heads]
    beta: Tensor,
    params: RecurrenceParams,
    state: Tensor,  # [heads, key_dim, value_dim]
) -> tuple[Tensor, Tensor]:
    """Run linear attention over some rows at once, in the chunked form of arXiv 2412.06464."""
    if params.normalizes:
        q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6) for x in (q, k))
    q, k = (x.repeat_interleave(len(state) // k.shape[1], 1) for x in (q * params.scale, k))
    q, k, v, beta, log_decay = (
        x.transpose(0, 1) for x in (q, k, v, beta[..., None], log_decay[..., None])
    )
    total = log_decay.cumsum(1)
    from_start, between = total.exp(), (total - total.mT).tril().exp().tril()
    updates = beta * v
    if params.delta_rule:  # each update depends on those before it, which is a triangular system
        updates = torch.linalg.solve_triangular(
            beta * (k @ k.mT) * between,
            updates - beta * from_start * (k @ state),
            upper=False,
            unitriangular=True,
        )
    out = from_start * (q @ state) + ((q @ k.mT) * between) @ updates
    state = from_start[:, -1:] * state + (k * between[:, -1, :, None]).mT @ updates
    return out.transpose(0, 1), state
