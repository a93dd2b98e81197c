import math

import pytest
import torch

from kvboost import GenerationMode, OptionError
from kvboost.options import Generation, Options


@pytest.mark.parametrize(
    ("size", "expected"),
    [(4096, 4096), (2e9, 2 * 10**9), ("4GiB", 4 << 30), ("1.5 mb", 1_500_000), ("12", 12)],
)
def test_sizes_are_bytes_or_text(size, expected):
    assert Options(max_cache_bytes=size).max_cache_bytes == expected


def test_enums_and_torch_values_also_take_their_strings():
    assert Generation(mode="baseline").mode is GenerationMode.BASELINE
    options = Options(dtype=torch.float32, device=torch.device("cpu"))
    assert (options.dtype, options.device) == ("float32", "cpu")


@pytest.mark.parametrize(
    ("group", "name", "values"),
    [
        (Options, "chunk_size", [0, 1.5, "8", True]),
        (Options, "max_cache_bytes", [0, -1, "4 parsecs", "1e999", math.nan, True]),
        (Options, "recompute_ratio", [-0.1, 1.1, math.nan]),
        (Options, "recompute_strategy", ["best", 1]),
        (Options, "dtype", ["int8", torch.int8]),
        (Options, "device", ["tpu", "cuda:x"]),
        (Generation, "max_new_tokens", [0, -1, 2.0]),
        (Generation, "mode", ["fast", ["baseline"]]),
        (Generation, "temperature", [-1, math.inf, 10**400, "hot"]),
        (Generation, "do_sample", ["no"]),
        (Generation, "stop", ["", [""], [1], 5]),
        (Generation, "seed", [-1, 2**64]),
        (Generation, "cache_salt", [b"x"]),
    ],
)
def test_a_value_out_of_range_is_named(group, name, values):
    shown = "a string$" if name == "cache_salt" else ".*, not "  # a secret's value is not
    for value in values:
        with pytest.raises(OptionError, match=f"^{name} must be {shown}"):
            group.named({name: value})


def test_a_misspelling_is_named_with_its_likely_meaning(monkeypatch):
    with pytest.raises(OptionError, match="'chunksize'; did you mean chunk_size"):
        Options.resolve({"chunksize": 8})
    monkeypatch.setenv("KVBOOST_MAX_CHUNK", "8")
    with pytest.raises(OptionError, match="did you mean KVBOOST_MAX_CHUNKS"):
        Options.resolve({})


def test_environment_variables_override_defaults_but_not_arguments(monkeypatch):
    monkeypatch.setenv("KVBOOST_CHUNK_SIZE", "32")
    monkeypatch.setenv("KVBOOST_MAX_CHUNKS", "7")
    monkeypatch.setenv("KVBOOST_TRUST_REMOTE_CODE", "false")
    monkeypatch.setenv("KVBOOST_SERVICE_PORT", "80")  # Kubernetes sets such
    assert Options.resolve({"max_chunks": 9}) == Options(chunk_size=32, max_chunks=9)
    monkeypatch.setenv("KVBOOST_CHUNK_SIZE", "many")
    with pytest.raises(OptionError, match=r"KVBOOST_CHUNK_SIZE must be .*'many'"):
        Options.resolve({})


def test_secrets_stay_out_of_reprs():
    assert "hf_secret" not in repr(Options(token="hf_secret"))
