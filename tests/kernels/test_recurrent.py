"""The convolution and the recurrence, against their definitions one row at a time."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from kvboost.kernels import Layout, RecurrenceParams, ReferenceKernels, Segment
from kvboost.kernels.native import NativeKernels, variants
from kvboost.step import StateRows

ROWS = 150 + 1 + 2
reference = ReferenceKernels()


def layout_of(*sequences):
    """Each sequence is its number of rows, its source, and its targets by row."""
    segments = []
    for count, source, targets in sequences:
        state = StateRows(source, np.array([targets.get(row, -1) for row in range(count)]))
        segments.append(Segment(np.arange(count), np.arange(count), state=state))
    return Layout(segments, 1, torch.device("cpu"))


# A prefill from a snapshot that takes two more, a decoding step in place, and a new text.
BATCH = (150, 0, {0: 1, 99: 2, 149: 3}), (1, 4, {0: 4}), (2, -1, {1: 5})


def row_by_row(step, states):
    outputs = []
    for count, source, targets in BATCH:
        state = states[source].clone() * (source >= 0)
        for row in range(count):
            out, state = step(len(outputs), state)
            outputs.append(out)
            if row in targets:
                states[targets[row]] = state
    return torch.stack(outputs), states


def within_a_pool(*shape):
    """Return states that are one layer's part of wider state slots."""
    return torch.randn(7, 5 + np.prod(shape))[:, 3:-2].unflatten(1, shape)


@pytest.mark.parametrize(
    ("taps", "channels", "has_silu"), [(4, 530, True), (3, 7, False), (9, 5, True)]
)
def test_the_convolution_follows_its_definition(native, taps, channels, has_silu):
    x, weight = torch.randn(ROWS, channels + 3)[:, 3:], torch.randn(taps, channels)
    bias, start = None if has_silu else torch.randn(channels), within_a_pool(taps - 1, channels)

    def step(row, state):
        inputs = torch.cat([state, x[row, None]])
        out = (inputs * weight).sum(0)
        return functional.silu(out) if has_silu else out + bias, inputs[1:]

    expected = row_by_row(step, start.clone())
    for kernels, states in ((reference, start.clone()), (native, start)):
        out = kernels.convolve(x, weight, bias, has_silu, states, layout_of(*BATCH))
        torch.testing.assert_close((out, states), expected, atol=1e-4, rtol=0)


def inputs_of(rows, heads, key_heads, key_dim, value_dim):
    q, k = torch.randn(rows, key_heads, 2 * key_dim).chunk(2, -1)
    gates = -0.2 * torch.rand(rows, heads), torch.rand(rows, heads)
    return q, k, torch.randn(rows, heads, value_dim), *gates


@pytest.mark.parametrize("delta_rule", [True, False])
@pytest.mark.parametrize("sizes", [(2, 1, 32, 64), (6, 3, 5, 37), (1, 1, 3, 2)])
def test_the_recurrence_follows_its_definition(native, sizes, delta_rule):
    inputs, (heads, key_heads, key_dim, value_dim) = inputs_of(ROWS, *sizes), sizes
    params, start = (
        RecurrenceParams(0.3, delta_rule, delta_rule),
        within_a_pool(heads, key_dim, value_dim),
    )

    def step(row, state):
        q, k, v, log_decay, beta = (x[row] for x in inputs)
        q, k = (x.repeat_interleave(heads // key_heads, 0)[:, None] for x in (q, k))
        if delta_rule:
            q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
        state = state * log_decay.exp()[:, None, None]
        state = state + k.mT @ (beta[:, None, None] * (v[:, None] - delta_rule * (k @ state)))
        return 0.3 * (q @ state)[:, 0], state

    expected = row_by_row(step, start.clone())
    for kernels, states in ((reference, start.clone()), (native, start)):
        out = kernels.recur(*inputs, params, states, layout_of(*BATCH))
        torch.testing.assert_close((out, states), expected, atol=1e-4, rtol=1e-4)


def test_where_a_sequence_is_cut_changes_no_bit(native):
    inputs, params = inputs_of(150, 4, 2, 24, 40), RecurrenceParams(0.3, True, True)
    x, weight, outcomes = torch.randn(150, 40), torch.randn(4, 40), []
    for starts in ([0], [0, 1, 2, 66, 149]):
        states, outputs = (torch.zeros(1, 4, 24, 40), torch.zeros(1, 3, 40)), []
        for rows, layout in layout_of((150, -1, {149: 0})).cut(starts):
            mixed = native.recur(*(each[rows] for each in inputs), params, states[0], layout)
            convolved = native.convolve(x[rows], weight, None, True, states[1], layout)
            outputs.append(torch.cat([mixed.flatten(1), convolved], 1))
        outcomes.append((torch.cat(outputs), states))
    torch.testing.assert_close(*outcomes, atol=0, rtol=0)


def test_bad_states_never_reach_c():
    native, x = NativeKernels(variants()[0]), torch.ones(1, 4)
    stateless = Layout([Segment(np.arange(1), np.arange(1))], 1, x.device)
    for message, states, layout in [
        ("state 2 is outside", torch.ones(2, 2, 4), layout_of((1, 2, {}))),
        ("state 3 is outside", torch.ones(2, 2, 4), layout_of((1, 0, {0: 3}))),
        ("expected float32 states", torch.ones(2, 3, 4), layout_of((1, 0, {}))),
        ("dense float32 heads", torch.ones(2, 2, 4), layout_of((2, 0, {}))),
        ("the state of every sequence", torch.ones(2, 2, 4), stateless),
    ]:
        with pytest.raises(ValueError, match=message):
            native.convolve(x, torch.ones(3, 4), None, False, states, layout)
