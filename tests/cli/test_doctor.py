import json

import torch

from kvboost import KVBoost
from scripts.small_models import small_model
from tests.adapters import save_adapter
from tests.models import stock_logits, tiny_model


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


def test_generate_takes_an_adapters_folder(kvboost, folder, tmp_path, tokenizer):
    oracle = save_adapter(tiny_model(), tmp_path)
    flags = "--adapter", tmp_path, "--dtype=float32", "--json"
    logits = json.loads(kvboost("generate", "--model", folder, *flags, "Hi")[1])[
        "first_token_logits"
    ]
    assert (torch.tensor(logits) - stock_logits(oracle, tokenizer.encode("Hi"))).abs().max() < 1e-2


def test_chat_takes_an_adapters_folder(kvboost, folder, tmp_path):
    save_adapter(tiny_model(), tmp_path)
    with KVBoost.from_pretrained(folder) as engine:
        engine.load_adapter("a", tmp_path)
        turn = [{"role": "user", "content": "Hi"}]
        base, adapted = (engine.generate(turn, 8, adapter=x).output_text for x in (None, "a"))
    flags = "--model", folder, "--adapter", tmp_path, "--max-new-tokens", 8
    assert kvboost("chat", *flags, stdin=b"Hi\n")[:2] == (0, f"{adapted}\n")
    assert adapted != base
