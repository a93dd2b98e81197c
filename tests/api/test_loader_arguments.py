import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from kvboost import KVBoost, ModelError, OptionError
from kvboost.api.loader_arguments import as_options
from tests.gguf_files import write_gguf
from tests.models import byte_tokenizer, text, tiny_model


def test_the_arguments_of_transformers_find_a_model_in_another_cache(folder, tmp_path):
    repository, commit = tmp_path / "models--owner--tiny", "a" * 40
    shutil.copytree(folder, repository / "snapshots" / commit / "final")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    arguments = {"local_files_only": True, "subfolder": "final", "low_cpu_mem_usage": True}
    engine = KVBoost.from_pretrained(
        "owner/tiny", cache_dir=tmp_path, torch_dtype=torch.float32, device_map="cpu", **arguments
    )
    assert (engine.options.dtype, engine.options.device) == ("float32", "cpu")
    with pytest.raises(ModelError, match="owner/tiny is neither"):
        KVBoost.from_pretrained("owner/tiny", cache_dir=tmp_path / "empty", **arguments)


@pytest.mark.parametrize(
    ("device_map", "device"),
    [("auto", None), (1, "cuda:1"), ({"": 0}, "cuda:0"), (torch.device("cpu"), "cpu")],
)
def test_a_device_map_names_the_device(device_map, device):
    assert as_options({"device_map": device_map, "load_in_4bit": False}) == {"device": device}


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ({"device_map": {"model": 0, "lm_head": "cpu"}}, "use tensor_parallel"),
        ({"max_memory": {0: "1GiB"}}, "use weight_budget"),
        ({"load_in_4bit": True}, "quantized already"),
        ({"torch_dtype": "float16", "dtype": "float32"}, "give only dtype"),
    ],
)
def test_an_argument_with_no_meaning_here_names_what_to_use(folder, arguments, advice):
    with pytest.raises(OptionError, match=advice):
        KVBoost.from_pretrained(folder, **arguments)


def test_threads_load_engines_while_another_generates(folder, tmp_path):
    def logits(engine):
        return engine.generate(text(0, 9), 1, "baseline").first_token_logits

    expected = logits(first := KVBoost.from_pretrained(folder))
    file = tmp_path / "tiny.gguf"
    write_gguf(tiny_model(intermediate_size=64), byte_tokenizer([("a", "b")]), file)
    with ThreadPoolExecutor(4) as threads:
        gguf = threads.submit(KVBoost.from_pretrained, file)
        loads = [
            threads.submit(KVBoost.from_pretrained, folder, torch_dtype="auto", draft_model=draft)
            for draft in (None, folder, None)
        ]
        while not all(load.done() for load in loads):
            assert torch.equal(logits(first), expected)
    assert all(torch.equal(logits(load.result()), expected) for load in loads)
    assert torch.equal(logits(gguf.result()), logits(KVBoost.from_pretrained(file)))
    assert torch.get_default_dtype() == torch.float32
