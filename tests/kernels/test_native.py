"""Tests of every variant of the C kernels against the reference kernels."""

import numpy as np
import pytest
import torch

from kvboost.kernels import (
    Activation,
    AttentionParams,
    Layout,
    Part,
    ReferenceKernels,
    Segment,
)
from kvboost.kernels.native import NativeKernels, variants
from tests.bounds import assert_within_rounding, bfloat16_products

CPU = torch.device("cpu")
reference = ReferenceKernels()


def rounded(*shape):
    return torch.randn(*shape).bfloat16().float()


def assert_attention_close(native, out, expected, q, k, v, layer, segments, params):
    """Check attention's output. Only `avx512_bf16` rounds the softmax weights to 16 bits."""
    if native.name != "avx512_bf16":
        torch.testing.assert_close(out, expected, atol=1e-4, rtol=0)
        return
    layout = Layout(segments, k.shape[1], CPU)
    with bfloat16_products():
        bfloat16 = reference.attend(q, k, v, layer.clone(), layout, params)
    assert_within_rounding(out, expected, bfloat16)


def test_the_kernels_under_test_get_several_threads_however_few_torch_has(native, monkeypatch):
    data, threads = torch.ones(64), native.threads
    operations = native.probe(data, 1)  # each thread of the team does the same number
    monkeypatch.setattr(NativeKernels, "threads", 1)
    assert operations / native.probe(data, 1) == threads > 1


@pytest.mark.parametrize("threads", [1, 2, 3, 40])
def test_any_number_of_threads_does_every_task_of_a_linear_layer(native, threads, monkeypatch):
    weight, x = torch.randn(300, 40).bfloat16(), rounded(400, 40)
    monkeypatch.setattr(NativeKernels, "threads", threads)
    torch.testing.assert_close(native.linear(x, native.pack(weight, None)), x @ weight.float().T)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_embeddings_are_read_from_the_packed_head(native, dtype):
    weight, tokens = torch.randn(70, 33).to(dtype), torch.tensor([[0, 69, 16, 15, 0]])
    assert torch.equal(native.embed(tokens, native.pack(weight, None)), weight[tokens].float())


@pytest.mark.parametrize("hidden", [1, 7, 64, 963])
def test_norm_and_activation_equal_the_reference_and_ignore_other_rows(native, hidden):
    x, weight = 8 * torch.randn(70, hidden), torch.randn(hidden)
    x[0, 0], x[1, 0] = 500, -500
    torch.testing.assert_close(
        native.rms_norm(x, weight, 1e-2), reference.rms_norm(x, weight, 1e-2)
    )
    torch.testing.assert_close(native.rms_norm(x, None, 1e-2), reference.rms_norm(x, None, 1e-2))
    assert torch.equal(native.rms_norm(x[3:4], weight, 0), native.rms_norm(x, weight, 0)[3:4])
    for kind in Activation:
        out = native.activate(x, kind)
        torch.testing.assert_close(out, reference.activate(x, kind), atol=1e-6, rtol=1e-5)
        assert torch.equal(native.activate(x[3:4], kind), out[3:4])


@pytest.mark.parametrize(
    ("window", "cap", "sinks"), [(None, None, 0), (5, None, 0), (140, 1.5, 0), (None, None, 3)]
)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim"),
    [(4, 4, 2), (15, 5, 64), (7, 1, 80), (4, 2, 128), (200, 1, 6)],
)
def test_attention_equals_the_reference(native, heads, kv_heads, head_dim, window, cap, sinks):
    params = AttentionParams(
        head_dim**-0.5, window, cap, sinks * torch.randn(heads) if sinks else None
    )
    rng = np.random.default_rng(0)
    slots = rng.permutation(900)
    scattered = np.sort(rng.choice(np.arange(30, 300), 41, replace=False))
    segments = [
        Segment(slots[:300], scattered, scored_queries=9),
        Segment(np.append(slots[:30], slots[300:529]), np.arange(100, 259)),  # shares a prefix
        Segment(slots[600:601], np.array([0]), scored_queries=1),
        Segment(slots[700:828], np.array([127])),
    ]
    q, k, v = (rounded(1, 202, n, head_dim).transpose(1, 2) for n in (heads, kv_heads, kv_heads))
    pool = rounded(2, kv_heads, 900, head_dim).bfloat16()
    pool[:, :, slots[scattered[-1] + 1 : 300]] = torch.nan  # not written yet
    outcomes = []
    for kernels in (native, reference):
        layout, layer = Layout(segments, kv_heads, CPU), pool.clone()
        out = kernels.attend(q, k, v, layer, layout, params)
        outcomes.append((out, layout.attention_scores, layer))
    (out, attention_scores, layer), expected = outcomes
    assert_attention_close(native, out, expected[0], q, k, v, pool, segments, params)
    torch.testing.assert_close(attention_scores, expected[1], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(layer, expected[2], atol=0, rtol=0, equal_nan=True)
    assert (attention_scores[-1].sum() == pytest.approx(heads)) == (
        not sinks
    )  # a first row sees itself alone


@pytest.mark.parametrize(
    ("window", "heads", "head_dim"), [(None, 6, 48), (140, 6, 48), (None, 2, 64), (140, 6, 128)]
)
def test_attention_is_batch_invariant(native, window, heads, head_dim):
    table = np.random.default_rng(0).permutation(400)
    q, k, v = (torch.randn(1, n, 400, head_dim) for n in (heads, 2, 2))
    layer = torch.empty(2, 2, 400, head_dim, dtype=torch.bfloat16)

    def attend(rows):
        layout = Layout([Segment(table, np.array(rows))], 2, CPU)
        return native.attend(
            *(x[:, :, rows] for x in (q, k, v)), layer, layout, AttentionParams(0.2, window)
        )

    whole = attend(list(range(400)))
    for rows in (
        [0],
        [127],
        [128],
        [399],
        [9, 300],
        [1, 2, 200, 201],
        [3, 129, 130, 290, 398],
        list(range(101, 333)),
    ):
        assert torch.equal(attend(rows), whole[:, rows])


@pytest.mark.parametrize("window", [None, 140])
@pytest.mark.parametrize("seed", range(3))
def test_sequences_that_share_slots_attend_as_they_do_alone(native, seed, window, monkeypatch):
    monkeypatch.setattr(NativeKernels, "threads", 1 + 2 * seed)
    rng, segments = np.random.default_rng(seed), []
    for number in range(1, 13):
        shared, private = rng.choice([0, 127, 128, 255, 256, 300, 300]), rng.choice([1, 2, 140])
        table = np.append(np.arange(shared), 300 * number + np.arange(private))
        rows = np.arange(len(table))[-rng.choice([1, private]) :]
        segments.append(Segment(table, rows, scored_queries=number % 2))
    together = Layout(segments, 2, CPU)
    q, k, v = (torch.randn(1, n, together.rows, 8) for n in (6, 2, 2))
    layer = torch.randn(2, 2, 3900, 8).bfloat16()
    whole = native.attend(q, k, v, layer, together, AttentionParams(0.5, window))
    for number, (segment, end) in enumerate(zip(segments, together.row_ends, strict=True)):
        alone, rows = Layout([segment], 2, CPU), slice(end - len(segment.index), end)
        out = native.attend(
            *(x[:, :, rows] for x in (q, k, v)), layer, alone, AttentionParams(0.5, window)
        )
        assert torch.equal(out, whole[:, rows])
        assert not segment.scored_queries or torch.equal(
            alone.scores_of(0), together.scores_of(number)
        )


@pytest.mark.parametrize(("planes", "is_chunked"), [(1, False), (2, True)])
def test_latents_chunks_and_shared_kv_equal_the_reference(native, planes, is_chunked):
    """The layout has scores for more KV heads than this layer has."""
    segments = [Segment(np.arange(300), np.array([0, 139, 140, 150, 299]), scored_queries=2)]
    q, k, pool = rounded(1, 4, 5, 40), rounded(1, 1, 5, 40), rounded(planes, 1, 300, 40).bfloat16()
    params, outcomes = AttentionParams(0.2, 140 * is_chunked, is_chunked=is_chunked), []
    for kernels in (reference, native):
        layout, layer = Layout(segments, 3, CPU), pool.clone()
        out = kernels.attend(q, k, k, layer, layout, params)
        outcomes.append((out, layout.attention_scores, layer))
    assert_attention_close(native, out, outcomes[0][0], q, k, k, pool, segments, params)
    torch.testing.assert_close(outcomes[1][1:], outcomes[0][1:], atol=1e-4, rtol=1e-4)
    if is_chunked:  # the first row of a chunk sees itself alone
        torch.testing.assert_close(out[0, 2], k[0, :, 2].expand(4, -1), atol=1e-4, rtol=0)
    # One row of one KV head is split between the threads.
    last = Layout([Segment(np.arange(300), np.array([299]))], 3, CPU)
    assert torch.equal(native.attend(q[:, :, 4:], None, None, layer, last, params), out[:, 4:])


def test_latents_move_as_keys_do(native):
    keys_and_values, angles = torch.randn(3, 2, 1, 20, 24).bfloat16(), 6 * torch.rand(2, 4)
    tokens, shifts = (
        (np.array([4, 9]), np.array([0, 1]), angles.cos(), angles.sin()),
        torch.randn(3, 2, 1, 2, 24),
    )
    latents = keys_and_values[:, :1].clone()
    for pool in (keys_and_values, latents):
        native.move(pool, *tokens)
        native.shift_groups(pool, *tokens, shifts[:, : pool.shape[1]].contiguous())
    assert torch.equal(latents, keys_and_values[:, :1])


def test_the_probe_counts_its_operations(native):
    data = torch.ones(1001)
    assert native.probe(data, 0) == 0 < native.probe(data, 2) == 2 * native.probe(data, 1)


@pytest.mark.parametrize(("head_dim", "half"), [(64, 32), (24, 12), (80, 10)])
def test_moving_rotates_only_the_rotary_part_of_keys(native, head_dim, half):
    before = torch.randn(3, 2, 2, 20, head_dim).bfloat16()
    source, target = np.array([4, 4, 9]), np.array([0, 19, 7])
    angles = 6 * torch.rand(3, half)
    pool, expected = before.clone(), before.clone()
    native.move(pool, source, target, angles.cos(), angles.sin())
    reference.move(expected, source, target, angles.cos(), angles.sin())
    assert torch.equal(pool, expected)
    moved, original = pool[:, :, :, target], before[:, :, :, source]
    assert torch.equal(moved[:, 1], original[:, 1])
    assert torch.equal(moved[..., 2 * half :], original[..., 2 * half :])
    assert not torch.equal(moved[:, 0], original[:, 0])


@pytest.mark.parametrize(("head_dim", "half"), [(64, 32), (24, 12), (80, 10)])
def test_sums_and_shifts_by_group_equal_the_reference(native, head_dim, half):
    before, start = torch.randn(3, 2, 2, 20, head_dim).bfloat16(), torch.randn(3, 2, 2, 3, head_dim)
    angles, outcomes = 6 * torch.rand(4, half), []
    tokens = np.array([4, 0, 19, 7]), np.array([2, 0, 2, 2]), angles.cos(), angles.sin()
    for kernels in (native, reference):
        pool, sums = before.clone(), start.clone()
        kernels.sum_groups(pool, *tokens, sums)
        kernels.shift_groups(pool, *tokens, start)
        outcomes.append((pool, sums))
    torch.testing.assert_close(*outcomes)
    with pytest.raises(ValueError, match="do not fit the pool"):
        native.sum_groups(pool, *tokens, start[:, :, :, :2].clone())


def test_bad_shapes_and_slots_never_reach_c():
    native, x = NativeKernels(variants()[0]), torch.ones(1, 1, 1, 4)
    pool = torch.zeros(1, 2, 1, 8, 4, dtype=torch.bfloat16)

    def attend(q=x, layer=pool[0], table=(0,), index=(0,)):
        layout = Layout([Segment(np.array(table), np.array(index))], 1, CPU)
        native.attend(q, x, x, layer, layout, AttentionParams(1.0))

    def move(source, target):
        native.move(pool, np.array(source), np.array(target), torch.ones(1, 2), torch.ones(1, 2))

    refused = {
        "float32 rows of 5": lambda: native.linear(x, native.pack(torch.ones(3, 5), None)),
        "float32 rows of 4": lambda: native.activate(x.double(), Activation.SILU),
        "outside a pool": lambda: attend(table=[8]),
        "negative": lambda: attend(table=[-1]),
        "do not lie in": lambda: attend(index=[1]),
        "do not ascend": lambda: attend(table=[0, 1], index=[1, 0]),
        "dense float32 heads": lambda: attend(q=torch.ones(1, 1, 1, 8)[..., ::2]),
        "bfloat16 pool": lambda: attend(layer=pool[0].float()),
        "slot 8 is outside": lambda: move([0], [8]),
        "slot 9 is outside": lambda: move([9], [0]),
        "slot or group -1": lambda: move([0], [-1]),
        "a bias of": lambda: native.pack(torch.ones(128, 4), torch.ones(1)),
        "distinct": lambda: move([1], [1]),
        "do not fit": lambda: move([0, 1], [2, 3]),
    }
    for message, call in refused.items():
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("window", [None, 140])
def test_attention_in_parts_equals_the_whole(native, window):
    segments = [
        Segment(np.arange(400), np.array([5, 200, 399]), 2),
        Segment(np.arange(400, 430), np.array([29])),
    ]
    q, k, v = (rounded(1, n, 4, 24) for n in (6, 2, 2))
    layer, params = (
        torch.randn(2, 2, 430, 24).bfloat16(),
        AttentionParams(0.2, window, 4.0, torch.randn(6)),
    )
    expected = native.attend(q, k, v, layer, whole := Layout(segments, 2, CPU), params)
    outcomes = []
    for kernels in (native, reference):
        layout = Layout(segments, 2, CPU)
        parts = [Part(layer, layout, x) for x in (range(128), range(128, 384), range(384, 512))]
        outcomes.append(
            (kernels.attend_parts(q, parts.copy, layout, params), layout.attention_scores)
        )
    torch.testing.assert_close(outcomes[0], (expected, whole.attention_scores), atol=0, rtol=0)
    out, attention_scores = outcomes[1]
    torch.testing.assert_close(attention_scores, whole.attention_scores, atol=1e-4, rtol=1e-4)
    assert_attention_close(native, expected, out, q, k, v, layer, segments, params)
