import json

import pytest

from tests.cli.texts import BODY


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


def test_audit_takes_a_corpus_and_a_quantized_model(kvboost, folder, prompts, tmp_path):
    (tmp_path / "corpus.txt").write_text(BODY)
    flags = "audit", prompts, "--model", folder, "--max-new-tokens", 2, "--recompute-ratio", 0.9
    found = json.loads(kvboost(*flags, "--warm", tmp_path / "corpus.txt", "--json")[1])
    assert (found["audited"]["approximate"], found["quantized"]) == (6, None)
    assert "quantized, no reuse" in kvboost(*flags, "--quantized", folder)[1]


@pytest.mark.parametrize("command", [["audit"], ["explain", "--prompts"]])
def test_a_prompt_that_the_model_refuses_is_named_by_its_line(kvboost, folder, prompts, command):
    prompts.write_text('"a"\n\n{"prompt": [999]}\n"b"')
    code, _, err = kvboost(*command, prompts, "--model", folder)
    assert code == 2
    assert "prompts.jsonl, line 3: token id 999" in err
