import json
import os
import shutil
import sys

import pytest
from safetensors.torch import load_file, save

from kvboost.model import ModelIdentity, load_recorded, progress
from kvboost.model.loaders import identity, startup_cache
from kvboost.model.loaders.fingerprint import fingerprint
from kvboost.options import Options


@pytest.fixture
def cache_file(tmp_path, monkeypatch):
    monkeypatch.setenv("KVBOOST_STARTUP_CACHE", str(tmp_path / "startup"))
    return tmp_path / "startup/fingerprints.json"


@pytest.fixture
def copy(folder, tmp_path, cache_file):
    return shutil.copytree(folder, tmp_path / "model")


@pytest.fixture
def hashed(copy, monkeypatch, skip_ahead):
    """Identifies the model in `copy`, checks the result, and returns whether it took hashing."""
    calls = []
    monkeypatch.setattr(identity, "fingerprint", lambda x, **_: calls.append(x) or fingerprint(x))

    def run(after_loading=lambda model: None, age=10, **options):
        skip_ahead(age)
        calls.clear()
        model = load_recorded(copy, Options(**options))[0]
        after_loading(model)
        assert ModelIdentity(model, Options(**options)).weights == fingerprint(model)
        return bool(calls)

    return run


def changed_weights(copy):
    """The bytes of the checkpoint with one other value, in the middle of a matrix."""
    tensors = {name: x.clone() for name, x in load_file(copy / "model.safetensors").items()}
    tensors["model.layers.1.mlp.up_proj.weight"][40, 30] += 1
    return save(tensors, {"format": "pt"})


def test_weights_are_hashed_once_for_each_way_of_loading_them(hashed):
    assert [hashed(), hashed()] == [True, False]
    assert [hashed(dtype="float32"), hashed(dtype="float32"), hashed()] == [True, False, False]


def test_each_variant_and_subfolder_has_its_own_hash(hashed, copy):
    (copy / "model.other.safetensors").write_bytes(changed_weights(copy))
    inner = shutil.copytree(copy, copy.with_name("inner")).rename(copy / "inner")
    assert [hashed(), hashed(variant="other"), hashed(variant="other")] == [True, True, False]
    assert [hashed(subfolder="inner"), hashed(subfolder="inner")] == [True, False]
    (inner / "model.other.safetensors").replace(inner / "model.safetensors")
    assert hashed(subfolder="inner")


def test_a_file_that_is_edited_in_place_and_backdated_is_hashed_again(hashed, copy):
    hashed()
    before = (path := copy / "model.safetensors").stat()
    path.write_bytes(changed_weights(copy))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (path.stat().st_size, path.stat().st_ino) == (before.st_size, before.st_ino)
    assert hashed()


def test_a_file_that_is_replaced_during_a_start_is_not_remembered(hashed, copy, cache_file):
    def replace_file(model):
        (copy / "new").write_bytes(changed_weights(copy))
        (copy / "new").replace(copy / "model.safetensors")

    assert hashed(replace_file)
    assert not cache_file.exists()


def test_a_file_that_was_just_written_is_not_remembered(hashed, cache_file):
    assert hashed(age=-60)
    assert not cache_file.exists()


def test_a_model_that_the_caller_loaded_is_not_remembered(model, cache_file):
    assert ModelIdentity(model, Options()).weights == fingerprint(model)
    assert not cache_file.exists()


def test_weights_that_differ_from_those_of_an_earlier_load_are_hashed_again(hashed):
    hashed()
    assert hashed(lambda model: model.model.layers[0].mlp.up_proj.weight.data.neg_())


def test_a_damaged_cache_is_a_miss_and_is_written_again(cache_file):
    startup_cache.remember(b"key", b"\x00\x01")
    intact = cache_file.read_bytes()
    other_types = [json.dumps(x).encode() for x in ([], {b"key".hex(): 7}, {b"key".hex(): None})]
    for data in (
        intact.replace(b'"0001', b'"0002'),
        intact[:-5],
        b"\xff",
        b"[" * 9999,
        *other_types,
    ):
        cache_file.write_bytes(data)
        assert startup_cache.recall(b"key") is None
        startup_cache.remember(b"key", b"\x00\x01")
        assert startup_cache.recall(b"key") == b"\x00\x01"


def test_a_cache_that_cannot_be_written_costs_only_time(hashed, cache_file):
    cache_file.parent.touch()
    assert [hashed(), hashed()] == [True, True]


def test_the_cache_keeps_only_its_newest_entries(cache_file, monkeypatch):
    monkeypatch.setattr(startup_cache, "MAX_ENTRIES", 2)
    keys = b"a", b"b", b"c"
    for key in keys:
        startup_cache.remember(key, key)
    assert [startup_cache.recall(key) for key in keys] == [None, b"b", b"c"]
    assert list(cache_file.parent.iterdir()) == [cache_file]


def test_the_cache_is_in_the_users_cache_folder_unless_it_is_off(tmp_path, monkeypatch):
    monkeypatch.setattr(startup_cache, "user_cache_path", lambda name, **_: tmp_path / name)
    monkeypatch.chdir(tmp_path)
    startup_cache.remember(b"key", b"value")
    assert not list(tmp_path.iterdir())
    monkeypatch.delenv("KVBOOST_STARTUP_CACHE")
    startup_cache.remember(b"key", b"value")
    assert (tmp_path / "kvboost/fingerprints.json").exists()


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_is_shown_only_on_a_terminal(model, is_terminal, capsys, monkeypatch):
    monkeypatch.setattr("transformers.utils.logging._tqdm_active", True)
    monkeypatch.setattr(progress, "DELAY", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    fingerprint(model)
    assert ("Hashing weights" in capsys.readouterr().err) == is_terminal
