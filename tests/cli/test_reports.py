import json

import pytest

from kvboost.bench.prose import sentences
from kvboost.bench.quality.tasks import TASKS
from tests.models import REAL, tiny_model

BODY = " ".join(sentences()[:3]) + " [bold]\x1b[2J"


@pytest.fixture
def prompts(tmp_path):
    path = tmp_path / "prompts.jsonl"
    path.write_text("\n".join(json.dumps(f"At {n}{n}: {BODY}") for n in range(6)), "utf-16")
    return path


def test_explain_shows_where_the_prefix_ends_and_escapes_text(kvboost, folder, prompts):
    code, out, _ = kvboost("explain", "--model", folder, "--prompts", prompts, "--dtype", "float32")
    assert code == 0
    assert "[exact: <s>At ]" in out
    assert "this prompt has: '55'" in out
    assert "[bold]\\x1b[2J" in out
    assert "\x1b" not in out


def test_explain_takes_a_warmed_file(kvboost, folder, tmp_path):
    (tmp_path / "doc").write_text(BODY)
    flags = "--model", folder, "--warm", tmp_path / "doc", "--json"
    explanation = json.loads(kvboost("explain", *flags, BODY + "?")[1])
    assert (explanation["exact"], explanation["cached_tokens"]) == (
        True,
        explanation["prompt_tokens"] - 1,
    )


def test_explain_says_why_cached_text_is_prefilled_again(kvboost, folder, tmp_path):
    (tmp_path / "doc").write_text(BODY[:100])
    prompt = f"{'1' * 300}{BODY[:100]}{'2' * 300}"
    out = kvboost("explain", "--model", folder, "--warm", tmp_path / "doc", prompt)[1]
    assert "100 more tokens are cached, but are prefilled again" in out


def test_audit_exits_1_when_it_flags(kvboost, folder, prompts):
    code, out, _ = kvboost(
        "audit", prompts, "--model", folder, "--recompute-strategy", "none", "--tolerance", 0
    )
    assert code == 1
    assert "Worst cases" in out
    assert "at most 0% of outputs changed, and a reply KL of at most 0.02" in " ".join(out.split())
    assert "Flagged: mode=chunk_kv_reuse recompute_strategy=none" in out
    code, out, _ = kvboost("audit", prompts, "--model", folder, "--mode", "prefix_cache", "--json")
    assert (code, json.loads(out)["recommended"]["changed"]) == (0, 0)


@pytest.mark.parametrize("command", [["audit"], ["explain", "--prompts"]])
def test_a_prompt_that_the_model_refuses_is_named_by_its_line(kvboost, folder, prompts, command):
    prompts.write_text('"a"\n\n{"prompt": [999]}\n"b"')
    code, _, err = kvboost(*command, prompts, "--model", folder)
    assert code == 2
    assert "prompts.jsonl, line 3: token id 999" in err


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


def test_audit_takes_a_corpus_and_a_quantized_model(kvboost, folder, prompts, tmp_path):
    (tmp_path / "corpus.txt").write_text(BODY)
    flags = "audit", prompts, "--model", folder, "--max-new-tokens", 2, "--recompute-ratio", 0.9
    found = json.loads(kvboost(*flags, "--warm", tmp_path / "corpus.txt", "--json")[1])
    assert (found["audited"]["approximate"], found["quantized"]) == (6, None)
    assert "quantized, no reuse" in kvboost(*flags, "--quantized", folder)[1]


def test_bench_chunks_compares_every_strategy(kvboost):
    out = kvboost("bench", "chunks", "--model", REAL, "--requests", 20, "--json")[1]
    outcomes = {each["strategy"]: each for each in json.loads(out)["outcomes"][4:]}
    assert all(each["found"] > 0.3 for each in outcomes.values())
    assert outcomes["document"]["stored_per_slot"] > outcomes["fixed"]["stored_per_slot"]
    assert (
        outcomes["document"]["chunks"]
        < outcomes["fixed"]["chunks"]
        < outcomes["semantic"]["chunks"]
    )
