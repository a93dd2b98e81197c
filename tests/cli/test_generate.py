import json
from dataclasses import fields

import torch

from kvboost import GenerationResult, KVBoost
from tests.adapters import save_adapter
from tests.models import stock_logits, tiny_model


def test_generate_takes_an_argument_a_file_or_standard_input(kvboost, folder, tmp_path):
    expected = KVBoost.from_pretrained(folder).generate("é\nb", 9, do_sample=True, seed=3)
    flags = ["generate", "--model", folder, "--max-new-tokens", 9, "--do-sample", "--seed", 3]
    (tmp_path / "prompt").write_bytes("é\r\nb".encode("utf-16"))
    assert kvboost(*flags, "--file", tmp_path / "prompt")[:2] == (0, expected.output_text + "\n")
    assert kvboost(*flags, stdin="é\nb".encode())[:2] == (0, expected.output_text + "\n")
    result = json.loads(kvboost(*flags, "--json", "--stop", "xy", "--stop", "yz", "é\nb")[1])
    assert list(result) == [each.name for each in fields(GenerationResult)]
    assert result["token_ids"] == expected.token_ids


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
