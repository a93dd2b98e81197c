"""KV that KVBoost 0.1.0 stored keeps serving, also where the arithmetic has changed since."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvboost import KVBoost
from kvboost.cache.store.factory import open_remote
from kvboost.cache.store.record import read_header
from kvboost.kernels.native import NativeKernels
from kvboost.model.loaders import identity
from tests.models import text
from tests.release.stored_kv import CASES, PROMPT, STORED, write_checkpoint

LONGER = PROMPT + text(0, 20)
RELEASED = {path.name for path in STORED.glob("*/*.kv")}


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts an engine on a checkpoint, by default with a copy of the release's disk cache."""
    monkeypatch.setenv("KVBOOST_KERNELS", "portable")
    shutil.copytree(STORED, tmp_path / "kv")
    names = {}

    def make(kind, change=lambda name: None, **tiers):
        if kind not in names:
            (tmp_path / kind).mkdir()
            change(names.setdefault(kind, write_checkpoint(kind, tmp_path / kind)))
        tiers = tiers or {"disk_cache_dir": tmp_path / "kv"}
        return KVBoost.from_pretrained(names[kind], device="cpu", max_cache_bytes="1MB", **tiers)

    return make


@pytest.fixture
def searches(monkeypatch):
    """The checkpoints for which the release's fingerprint was computed."""
    paths, compute = [], identity.release_fingerprint
    monkeypatch.setattr(
        identity, "release_fingerprint", lambda *given: paths.append(given[0]) or compute(*given)
    )
    return paths


def records_in(folder):
    return {path.name for path in Path(folder).glob("*/*.kv")}


def cached_tokens(engine, prompt=LONGER):
    with engine:
        return engine.generate(prompt, 1).cached_tokens


@pytest.mark.parametrize(("kind", "kernels"), CASES)
def test_the_kv_of_the_release_serves_and_only_a_16_bit_model_adds_to_it(
    start, kind, kernels, tmp_path, monkeypatch
):
    monkeypatch.setenv("KVBOOST_KERNELS", kernels)
    with start(kind) as engine:
        served, full = engine.generate(LONGER, 1), engine.generate(LONGER, 1, "baseline")
    assert served.cached_tokens == len(PROMPT)
    error = (served.first_token_logits - full.first_token_logits).norm()
    assert error < 0.05 * full.first_token_logits.norm()

    written = {name[:32] for name in records_in(tmp_path / "kv") - RELEASED}
    assert len(written) == 1
    assert (written <= {name[:32] for name in RELEASED}) == (kind in ("16-bit", "BF16"))
    assert cached_tokens(start(kind)) == len(LONGER) - 1


def test_kernels_with_new_16_bit_arithmetic_read_the_old_kv_and_write_their_own(
    start, tmp_path, monkeypatch
):
    monkeypatch.setattr(NativeKernels, "arithmetic", "new")
    monkeypatch.setattr(NativeKernels, "legacy_arithmetic", "portable")
    assert cached_tokens(start("16-bit")) == len(PROMPT)
    (written,) = {name[:32] for name in records_in(tmp_path / "kv") - RELEASED}
    assert written not in {name[:32] for name in RELEASED}


def test_the_kv_of_the_release_serves_from_a_remote_store_and_is_copied_to_disk(
    start, remote, tmp_path
):
    for path in STORED.glob("*/*.kv"):
        header = read_header(record := path.read_bytes())
        open_remote(remote.url, header.fingerprint, 600).put(header, record)
    engine = start("Q4_K_M", remote_cache=remote.url, disk_cache_dir=tmp_path / "empty")
    assert cached_tokens(engine) == len(PROMPT)
    assert cached_tokens(start("Q4_K_M", remote_cache=remote.url)) == len(LONGER) - 1
    assert cached_tokens(start("Q4_K_M", disk_cache_dir=tmp_path / "empty")) == len(LONGER) - 1


def test_the_kv_of_the_release_does_not_serve_other_weights(start):
    def change_one_weight(path):
        data = bytearray(path.read_bytes())
        data[-1000] ^= 1
        path.write_bytes(data)

    assert cached_tokens(start("Q4_K_M", change_one_weight)) == 0


def test_the_kv_of_the_release_is_not_used_if_it_ignored_a_tensor(tmp_path):
    folder = write_checkpoint("AWQ", tmp_path)
    config = KVBoost.from_pretrained(folder)._client.runner.config
    assert identity.release_fingerprint(folder, config, None)
    extra = {"model.layers.0.mlp.act.scales": torch.ones(256)}
    save_file(load_file(folder / "model.safetensors") | extra, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")
    assert not identity.release_fingerprint(folder, config, None)


def test_reset_and_expiry_reach_the_kv_of_the_release(start, tmp_path, skip_ahead):
    with start("Q8_0") as engine:
        engine.reset_cache()
    assert len(RELEASED - records_in(tmp_path / "kv")) == 1
    with start("AWQ") as engine:
        engine.warm(PROMPT, ttl=60)
    skip_ahead(61)
    assert cached_tokens(start("AWQ")) == 0


def test_the_release_fingerprint_is_computed_only_for_foreign_kv_and_only_once(
    start, searches, tmp_path, monkeypatch, skip_ahead
):
    for expected in (0, len(LONGER) - 1):
        assert cached_tokens(start("Q4_K_M", disk_cache_dir=tmp_path / "own")) == expected
    start("Q4_K_M", disk_cache_dir=tmp_path / "kv", kv_cache_bits=8).close()  # of another size
    assert not searches

    monkeypatch.setenv("KVBOOST_STARTUP_CACHE", str(tmp_path / "startup"))
    skip_ahead(10)
    for _ in range(2):
        assert cached_tokens(start("Q4_K_M"), PROMPT) == len(PROMPT) - 1
    assert len(searches) == 1
