"""What the host does for a GPU, counted on the simulated device: launches, waits and copies."""

import gc

import pytest
import torch

from kvboost import KVBoost, MissReason
from kvboost.engine.core import EngineCore
from tests.awq_files import write_awq
from tests.gpu.models import MODELS
from tests.models import VOCABULARY, text
from tests.tools import needs_transformers

ON_DEVICE = {"dtype": None, "device": "cuda", "max_cache_bytes": "100MB", "speculation": "off"}
LAYERS = 16


@pytest.fixture
def steps(simulated, monkeypatch):
    """The launches, the host waits and the downloaded bytes of each step."""
    seen, step = [], EngineCore.step

    def counted_step(core):
        simulated.reset()
        step(core)
        seen.append((simulated.launches, simulated.waits, simulated.downloaded))

    monkeypatch.setattr(EngineCore, "step", counted_step)
    # The kernels do not run, so there is nothing for the checks at load to compare.
    monkeypatch.setattr("kvboost.model.layers.fused._agree", lambda *_: True)
    return seen


@pytest.mark.parametrize("batch", [1, 64])
def test_a_dense_decode_step_has_at_most_12_launches_a_layer_and_one_wait(serve, steps, batch):
    engine = serve(MODELS["qwen2"](num_hidden_layers=LAYERS), cuda_graphs=False, **ON_DEVICE)
    engine.generate_batch([text(n, 5) for n in range(batch)], 3, ignore_eos=True)
    launches, waits, downloaded = steps[-1]
    assert launches.count("_attend") == LAYERS
    assert len(launches) <= 12 * LAYERS
    assert (len(waits), downloaded) == (1, 16 * batch)  # a token id, and two scores to check


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize(
    "family",
    ["qwen3_moe", "gpt_oss", "llama4_text", "deepseek_v3", "qwen3_5_text", "bamba", "gemma4_text"],
)
def test_experts_latents_and_recurrent_layers_add_no_wait(serve, steps, family, graphs):
    needs_transformers("5.27", "these models on the kernels")
    engine = serve(MODELS[family](), cuda_graphs=graphs, **ON_DEVICE)
    engine.generate_batch([text(n, 5) for n in range(3)], 3, ignore_eos=True)
    assert [len(waits) for _, waits, _ in steps] == [1, 1, 1]
    assert all(("graph" in launches) == graphs for launches, _, _ in steps)


def test_every_way_of_sampling_waits_once_and_leaves_the_logits_on_the_device(serve, steps):
    options = {"do_sample": True, "seed": 1, "top_p": 0.9, "top_k": 9, "min_p": 0.1, "logprobs": 2}
    options |= {"repetition_penalty": 1.1, "presence_penalty": 0.5, "regex": "[a-z]{9}"}
    serve(MODELS["llama"](), **ON_DEVICE).generate_batch([text(0, 9), text(1, 9)], 3, **options)
    assert [len(waits) for _, waits, _ in steps] == [1, 1, 1]
    assert steps[-1][2] < VOCABULARY


def test_a_pass_without_logits_waits_so_that_it_can_be_timed(serve, steps):
    serve(MODELS["llama"](), max_step_tokens=600, **ON_DEVICE).warm(text(0, 1000))
    assert [len(waits) for _, waits, _ in steps] == [1, 1]


@pytest.mark.parametrize(("graphs", "passes"), [(True, 2), (False, 3.1)])
def test_a_moved_prompt_takes_the_launches_of_few_passes(serve, steps, simulated, graphs, passes):
    """Its three passes are for scoring, for the repair, and for the question after the drift."""
    simulated.value_seconds = 1e-9
    model = MODELS["qwen2"](num_hidden_layers=LAYERS, max_position_embeddings=4096)
    engine = serve(model, cuda_graphs=graphs, max_step_tokens=4096, **ON_DEVICE)
    passages = [text(n, 196) for n in range(10)]
    engine.generate([x for passage in passages for x in passage] + text(10, 40), 1)
    ((full_pass, _, _),) = steps
    result = engine.generate([x for passage in passages[::-1] for x in passage] + text(11, 40), 1)
    launches = [name for names, _, _ in steps[1:] for name in names]
    assert (result.prompt_tokens, result.moved_tokens > 1500) == (2000, True)
    assert [launches.count(x) for x in ("_move", "_sum_groups", "_shift_groups")] == [1, 2, 1]
    assert launches.count("graph") == 3 * graphs
    assert len(launches) <= passes * len(full_pass)


@pytest.mark.parametrize(("value_seconds", "moves"), [(1e-7, True), (3e-10, False)])
def test_text_moves_only_if_the_rows_saved_pay_for_the_passes(
    serve, steps, simulated, value_seconds, moves
):
    simulated.value_seconds = value_seconds
    engine = serve(MODELS["llama"](), cuda_graphs=False, **ON_DEVICE)
    engine.warm(text(0, 300))
    result = engine.generate([1, 2, *text(0, 300)], 1)
    reason = MissReason.DIVERGED if moves else MissReason.NOT_WORTH_MOVING
    assert (result.moved_tokens > 0, result.miss_reason) == (moves, reason)


@pytest.mark.parametrize(
    ("value_seconds", "given", "budget"),
    [(1e-7, None, 512), (3e-10, None, 8192), (3e-10, 512, 512)],
)
def test_the_step_budget_follows_the_measured_costs_unless_it_is_given(
    serve, steps, simulated, value_seconds, given, budget
):
    simulated.value_seconds = value_seconds
    engine = serve(MODELS["llama"](), cuda_graphs=False, max_step_tokens=given, **ON_DEVICE)
    assert engine._client.core.scheduler.config.token_budget == budget


def test_a_slow_device_gets_no_graphs_whose_padding_would_cost_more_than_launching(
    serve, steps, simulated
):
    def most_rows(value_seconds):
        simulated.value_seconds = value_seconds
        graphs = serve(MODELS["llama"](), **ON_DEVICE)._client.runner._graphs
        return max(shape.rows for shape in graphs._graphs)

    assert (most_rows(1e-10), most_rows(1e-6)) == (512, 128)


def test_a_graph_that_is_not_used_lives_as_long_as_the_others(serve, steps, simulated):
    simulated.value_seconds = 1e-6
    graphs = serve(MODELS["llama"](), **ON_DEVICE)._client.runner._graphs
    assert len(graphs._recorder._graphs) == len(graphs) + 1
    assert gc.isenabled()


def test_doctor_says_what_runs_each_operation(kvboost, steps, tokenizer, tmp_path):
    write_awq(MODELS["qwen2"]().float(), tokenizer, tmp_path)
    _, out, _ = kvboost("doctor", "--model", tmp_path, "--max-cache-bytes", "10MB")
    lines = {line[:16].strip(): line[17:] for line in out.splitlines()}
    assert (lines["device"], lines["attention"], lines["float weights"]) == (
        "cuda",
        "Triton",
        "cuBLAS",
    )
    assert lines["packed weights"].startswith("Triton")
    assert lines["cuda graphs"].endswith("shapes")


def test_weights_that_the_caller_has_on_the_device_are_not_copied(steps, tokenizer):
    model = MODELS["llama"]().to("cuda")
    runner = KVBoost(model, tokenizer, **ON_DEVICE)._client.runner
    ours, theirs = (x.model.layers[0].mlp.up_proj for x in (runner._model, model))
    assert ours.forward.matrix.weight.data_ptr() == theirs.weight.data_ptr()


def test_the_simulated_device_refuses_what_cuda_would(simulated):
    on_device = torch.ones(2, device="cuda")
    with pytest.raises(RuntimeError, match="same device"):
        on_device + torch.ones(2)
    with pytest.raises(TypeError):
        on_device.numpy()
    simulated.reset()
    on_device.view(1, 2).add_(1).to("cuda")[0, 0].item()
    assert (simulated.launches, simulated.waits) == (["add_"], ["item"])
    early = on_device.to("cpu", non_blocking=True)
    assert early.isnan().all()
    torch.cuda.current_stream().synchronize()
    assert early.tolist() == [2, 2]
