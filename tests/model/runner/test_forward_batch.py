"""Tests of the persistent buffers that hold the inputs of a forward pass."""

import numpy as np
import pytest
import torch

from kvboost.kernels import Layout, Segment
from kvboost.kernels.devices import MIN_BUFFER_SIZE, InputBuffers
from kvboost.kernels.layout import PassShape
from kvboost.model import make_runner
from kvboost.model.runner.forward_batch import ForwardBatch
from kvboost.options import Options
from kvboost.step import Rows
from tests.models import stock_logits, text

CPU = torch.device("cpu")


def prefill(seed, length, first_slot=0, logit_rows=1, scored_queries=0):
    index = np.arange(length)
    segment = Segment(first_slot + index, index, scored_queries)
    return Rows(np.array(text(seed, length)), index, segment, logit_rows)


def run(runner, *batch):
    return runner.run(batch, runner.open_pool(400 * runner.cache_spec.bytes_per_token))


def test_buffers_keep_their_addresses_across_steps_of_different_sizes(model, monkeypatch):
    runner, fill, addresses = make_runner(model, CPU, Options()), ForwardBatch.fill, []
    batches = []  # kept alive, so that no address can repeat because its memory was freed

    def recording_fill(*arguments):
        batches.append(inputs := fill(*arguments))
        layout = inputs.layout
        tensors = inputs.token_ids, inputs.positions, inputs.logit_indices, layout.written
        addresses.append([x.data_ptr() for x in tensors] + layout.addresses)
        return inputs

    monkeypatch.setattr(ForwardBatch, "fill", recording_fill)
    run(runner, prefill(0, 20, scored_queries=1))
    run(runner, prefill(1, 200, logit_rows=5), prefill(2, 90, 200, scored_queries=3))
    run(runner, prefill(3, 1, scored_queries=1))
    assert addresses == [addresses[0]] * 3


def test_the_packed_layout_of_one_shape_keeps_its_addresses():
    buffers, shape = InputBuffers(CPU), PassShape(32, 4)
    batches = [prefill(0, 20)], [prefill(1, 3), prefill(2, 9, 200)]
    layouts = [Layout([x.segment for x in batch], 1, CPU, buffers, shape) for batch in batches]
    first, second = ([x.data_ptr() for x in layout.packed] for layout in layouts)
    assert first == second
    assert not any(address % 16 for address in first)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), (None, 0.1)])
def test_a_smaller_step_after_a_larger_one_gives_the_right_logits(model, dtype, tolerance):
    used, fresh = (make_runner(model, CPU, Options(dtype=dtype)) for _ in range(2))
    run(used, prefill(0, 200, logit_rows=7), prefill(1, 150, 200, scored_queries=4))
    (actual,), (expected,) = (run(runner, prefill(2, 9, 30)) for runner in (used, fresh))
    assert torch.equal(actual.logits, expected.logits)
    assert (actual.logits - stock_logits(model, text(2, 9))).abs().max() < tolerance


def test_a_later_step_leaves_the_outputs_of_an_earlier_one_unchanged(model):
    runner = make_runner(model, CPU, Options())
    (output,) = run(runner, prefill(0, 40, scored_queries=4))
    before = output.logits.clone(), output.scores.clone()
    run(runner, prefill(1, 40, scored_queries=4))
    assert all(map(torch.equal, (output.logits, output.scores), before))


def test_a_buffer_grows_only_for_more_values_than_it_has_held():
    buffers, size = InputBuffers(CPU), MIN_BUFFER_SIZE
    views = [buffers.fill("x", np.arange(n), np.int32) for n in (3, size, size + 1, 2 * size, 3)]
    first, grown = views[0].data_ptr(), views[2].data_ptr()
    assert first != grown
    assert [view.data_ptr() for view in views] == [first, first, grown, grown, grown]
    assert views[3].tolist() == list(range(2 * size))


@pytest.mark.parametrize("device", ["cpu", "cuda" if torch.cuda.is_available() else "meta"])
def test_a_buffer_made_in_inference_mode_is_refilled_outside_it(device):
    buffers = InputBuffers(torch.device(device))
    with torch.inference_mode():
        buffers.fill("x", [1, 2, 3], np.int32)
    for values in ([(4, 5), (6, 7)], []):
        view = buffers.fill("x", values, np.int32)
        assert (view.shape, view.dtype, view.device.type) == (np.shape(values), torch.int32, device)
        assert view.is_meta or np.array_equal(view.cpu(), values)
