"""Tests of the code that adapts to the installed version of `transformers`."""

import pytest
import torch

from kvboost import KVBoost, ModelError
from kvboost.model import compat, kv_bytes_per_token
from kvboost.model.compat import cache_name_of, has_transformers
from kvboost.options import Options
from scripts.small_models import small_model
from tests.gguf_files import write_gguf
from tests.models import byte_tokenizer, text, tiny_model


@pytest.mark.parametrize("family", ["llama", "mamba", "rwkv"])
def test_a_model_continues_from_the_cache_of_that_name(family):
    model, ids = small_model(family), torch.tensor([text(0, 9)])
    name = cache_name_of(model)
    cache = model(ids[:, :-1], use_cache=True)[name]
    continued = model(ids[:, -1:], use_cache=True, **{name: cache}).logits[0, -1]
    torch.testing.assert_close(continued, model(ids).logits[0, -1], atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("installed", "enough"),
    [("5.9.0", False), ("5.22.2", False), ("5.23.0.dev0", True), ("5.100.0", True)],
)
def test_versions_are_compared_as_numbers(monkeypatch, installed, enough):
    monkeypatch.setattr(compat.transformers, "__version__", installed)
    assert has_transformers("5.23") == enough


def test_only_a_gguf_file_that_an_old_transformers_would_read_is_refused(tmp_path, monkeypatch):
    words = byte_tokenizer([("t", "h")])
    path, other = (
        write_gguf(tiny_model(family, intermediate_size=96), words, tmp_path / f"{family}.gguf")
        for family in ("llama", "starcoder2")
    )
    monkeypatch.setattr(compat.transformers, "__version__", "5.17.0")
    message = r"needs transformers 5\.23 or later, but 5\.17\.0 is installed; run `pip install"
    with pytest.raises(ModelError, match=message):
        KVBoost.from_pretrained(other)
    assert kv_bytes_per_token(str(path), Options()) == 3 * 2 * 2 * 16 * 2
