import json

from kvboost.bench.prose import sentences
from kvboost.bench.quality.tasks import TASKS
from tests.models import tiny_model


def test_bench_quality_runs_every_task_and_resumes(kvboost, folder, tmp_path, steps):
    asked = [{"question": "What?", "answer": "it"}]
    records = [{"passage": each, "questions": asked} for each in sentences()[:12]]
    (tmp_path / "q").write_text(json.dumps(records))
    flags = ["bench", "quality", tmp_path / "q", "--model", folder, "--notebook", tmp_path / "n"]
    flags += ["--cases", 2, "--strategy", "auto", "--strategy", "none", "--ratio", 1]
    rows = json.loads(kvboost(*flags, "--json", "--timed", 1, "--plot", tmp_path / "p.png")[1])[
        "rows"
    ]
    assert [row["task"] for row in rows[::2]] == list(TASKS[:-3])
    for whole, none in zip(rows[::2], rows[1::2], strict=True):
        figures = whole["same"]["mean"], whole["divergence"]["high"], whole["recomputed"]
        if none["task"] == "same-passages":  # nothing moves
            assert figures[:2] == (1, none["divergence"]["high"]) == (1, 0)
            continue
        assert figures == (1, 0, 1)
        assert (
            whole["loss"]["reply_divergence"]["high"]
            == 0
            < none["loss"]["reply_divergence"]["mean"]
        )
        assert none["divergence"]["mean"] > 0
        assert none["speedup"] > 0
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")
    steps.clear()
    assert "two-passages" in kvboost(*flags, "--timed", 0)[1]
    assert len(steps) == 1  # the model's fingerprint


def test_bench_quality_takes_a_trace_and_multi_hop_questions_beside_a_quantized_model(
    kvboost, folder, tmp_path, prompts, tokenizer
):
    quantized = tiny_model(max_position_embeddings=4096, rms_norm_eps=0.01)
    quantized.save_pretrained(tmp_path / "m"), tokenizer.save_pretrained(tmp_path / "m")
    question = {"passages": sentences()[:3], "question": "What?", "answers": ["it"]}
    (tmp_path / "q").write_text(json.dumps([question] * 2))
    prompts.write_text(prompts.read_text("utf-16") + f'\n"{"a" * 5000}"')
    flags = ["bench", "quality", "--model", folder, "--notebook", tmp_path / "n", "--timed", 0]
    flags += ["--multi-hop", tmp_path / "q", "--trace", prompts, "--quantized", tmp_path / "m"]
    _, out, err = kvboost(*flags, "--strategy", "auto", "--json")
    hop, trace = json.loads(out)["rows"]
    assert (hop["task"], hop["cases"], hop["approximate"]) == ("multi-hop", 1, 1)
    assert (trace["cases"], trace["approximate"]) == (3, 2)  # the first finds an empty cache
    assert 0.33 < trace["computed"] < 0.7
    assert "trace: 1 cases are longer than the context" in err
    for row in hop, trace:
        assert min(row[x]["reply_divergence"]["mean"] for x in ("loss", "quantized_loss")) > 0
    assert kvboost(*flags, "--strategy", "auto")[1].count(" quantized ") == 2


def test_saved_replies_are_not_those_of_another_config(kvboost, tmp_path, tokenizer, steps):
    """The two windows give the same logits for a short prompt, and other ones for a long one."""
    flags = "--model", tmp_path / "m", "--task=keys", "--cases=1", "--strategy=none", "--timed=0"
    tokenizer.save_pretrained(tmp_path / "m")

    def forward_passes(window):
        model = tiny_model("mistral", sliding_window=window, max_position_embeddings=4096)
        model.save_pretrained(tmp_path / "m")
        steps.clear()
        assert kvboost("bench", "quality", *flags, "--notebook", tmp_path / "n")[0] == 0
        return len(steps)

    assert [forward_passes(window) > 1 for window in (2000, 2000, 3000)] == [True, False, True]


def test_cases_that_are_all_too_long_are_named_as_such(kvboost, folder, tmp_path):
    flags = "--model", folder, "--task=keys", "--max-model-len=100", "--notebook", tmp_path / "n"
    code, _, err = kvboost("bench", "quality", *flags)
    assert (code, "every case of keys is longer than the model's context" in err) == (2, True)
