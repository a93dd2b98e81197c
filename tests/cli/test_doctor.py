import json

import torch

from kvboost import KVBoost
from scripts.small_models import small_model


def test_the_doctor_needs_no_model(kvboost, monkeypatch):
    monkeypatch.setenv("KVBOOST_KERNELS", "pytorch")
    code, out, _ = kvboost("doctor")
    said = dict(line.split(None, 1) for line in out.splitlines())
    assert (code, said["torch"], said["kernels"]) == (0, torch.__version__, "pytorch")


def test_the_doctor_says_what_a_model_supports_and_why(kvboost, folder, tmp_path, tokenizer):
    found = json.loads(kvboost("doctor", "--model", folder, "--json")[1])
    assert (found["moved_text"], found["bytes_per_token"], found["correct"]) == (True, 384, True)
    small_model("gpt2").save_pretrained(tmp_path), tokenizer.save_pretrained(tmp_path)
    code, out, _ = kvboost("doctor", "--model", tmp_path)
    assert (code, "its positions are not rotary" in out) == (0, True)
    assert kvboost("generate", "--model", tmp_path, "--strict", "Hi")[0] == 2
    assert kvboost("generate", "--model", tmp_path, "Hi")[0] == 0
    assert kvboost("generate", "--model", tmp_path, "--no-strict", "Hi")[0] == 0


def test_a_failed_check_exits_with_1(kvboost, folder, monkeypatch):
    monkeypatch.setattr(KVBoost, "verify_correctness", lambda _: False)
    assert kvboost("doctor", "--model", folder)[0] == 1
