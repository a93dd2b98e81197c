"""The MPS path on the simulated device, which shows its logic but nothing of Metal itself."""

import numpy as np
import pytest
import torch

from kvboost import KVBoost
from kvboost.kernels import Layout, Segment, devices
from kvboost.model import is_out_of_memory
from tests.awq_files import write_awq
from tests.gpu.models import MODELS
from tests.gpu.simulated import SimulatedDevice
from tests.models import assert_as_stock, text


@pytest.fixture
def mps(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with SimulatedDevice("mps").installed(monkeypatch) as simulated:
        yield simulated


def test_a_mac_uses_the_c_kernels_if_they_are_built(mps, monkeypatch):
    monkeypatch.setattr(devices, "find_spec", lambda name: object())
    assert [devices.best_device(x).type for x in (None, "mps")] == ["cpu", "mps"]
    monkeypatch.setattr(devices, "find_spec", lambda name: None)
    assert devices.best_device(None).type == "mps"


def test_no_thread_uses_mps_without_the_lock(mps, serve, model, tmp_path):
    engines = [serve(device="mps", disk_cache_dir=tmp_path) for _ in range(2)]
    unlocked, prompt = [], text(0, 200)
    mps.on_launch = lambda name: devices._mps_lock._is_owned() or unlocked.append(name)
    assert_as_stock(model, prompt, engines[0].generate(prompt, 3))
    engines[0].flush()
    assert engines[1].generate(prompt, 1).cached_tokens == 199
    moved = engines[1].generate([1, *prompt], 1)
    assert moved.spans == serve_on_cpu(serve, prompt).spans
    assert mps.launches
    assert unlocked == []


def serve_on_cpu(serve, prompt):
    (engine := serve(device="cpu")).generate(prompt, 3)
    return engine.generate([1, *prompt], 1)


def test_attention_sees_few_context_lengths(mps):
    def length(tokens):
        segment = Segment(np.arange(tokens), np.array([tokens - 1]))
        return len(Layout([segment], 1, mps.device).on_device[0][1])

    lengths = {tokens: length(tokens) for tokens in range(1, 8193, 7)}
    assert len(set(lengths.values())) <= 20
    assert all(
        tokens <= size <= max(tokens + 127, 1.25 * tokens) for tokens, size in lengths.items()
    )


def test_the_pool_stays_within_what_mps_can_index(mps, serve, monkeypatch):
    monkeypatch.setattr("kvboost.cache.pool.MAX_MPS_ELEMENTS", 100_000)
    assert 99_000 < serve(device="mps")._client.core.pool.kv.numel() <= 100_000


def test_quantized_weights_are_expanded_once(mps, tokenizer, tmp_path, caplog):
    write_awq(MODELS["qwen2"]().float(), tokenizer, tmp_path)
    engine = KVBoost.from_pretrained(tmp_path, device="mps", max_cache_bytes="1MB")
    mps.reset()
    engine.generate(text(0, 5), 1)
    assert "expanded to floats" in caplog.text
    assert mps.launches.count("linear") == 2 * 7 + 1


def test_kv_that_was_stored_on_mps_serves_the_cpu(mps, folder, tmp_path):
    """The first release chose MPS on a Mac."""
    options = {"disk_cache_dir": tmp_path, "max_cache_bytes": "1MB"}
    with KVBoost.from_pretrained(folder, device="mps", **options) as engine:
        engine.warm(text(0, 200))
    engine = KVBoost.from_pretrained(folder, device="cpu", **options)
    assert engine.generate(text(0, 200), 1).cached_tokens == 199


def test_running_out_of_memory_on_mps_is_recognized():
    assert is_out_of_memory(RuntimeError("MPS backend out of memory (MPS allocated: 9.00 GiB"))
    assert not is_out_of_memory(RuntimeError("MPS does not support float64"))
