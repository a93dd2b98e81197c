"""The tests that `test_windows.py` runs in a process that imitates Windows."""

import importlib
import pkgutil
import shutil
import sys
from pathlib import Path

import psutil
import pytest
import torch

import kvboost as package
from kvboost import KVBoost, OptionError
from kvboost.bench.processes import peak_memory
from kvboost.bench.speed.startup import first_output
from kvboost.bench.speed.worker import WorkerPeer, WorkerSpec
from kvboost.cache.store.disk_index import INDEX_NAME
from kvboost.cache.store.folder import CacheFolder
from kvboost.kernels.build import native_status
from tests.cache.test_paging import least_budget as least_kv_budget
from tests.model.test_streaming import least_budget as least_weight_budget
from tests.models import text
from tests.server.hosts import until

OPTIONAL = {"llama_cpp", "openvino", "openvino_genai", "vllm"}
PROMPT = text(0, 300)


def test_every_module_imports():
    failed = {}
    for module in pkgutil.walk_packages(package.__path__, "kvboost."):
        try:
            if not module.name.endswith((".__main__", "._native")):
                importlib.import_module(module.name)
        except ImportError as error:
            if error.name not in {*OPTIONAL, "kvboost.kernels._native"}:
                failed[module.name] = error
    assert not failed
    assert "do not support Windows" in native_status()


def test_generate_and_chat_run(kvboost, folder):
    code, out, _ = kvboost("generate", "--model", folder, "--max-new-tokens", 3, "The tide")
    assert (code, bool(out)) == (0, True)
    code, out, _ = kvboost("chat", "--model", folder, "--max-new-tokens", 3, stdin=b"Hello\n")
    assert (code, bool(out)) == (0, True)


def test_the_disk_tier_outlives_a_damaged_index_and_leaves_no_file_open(folder, tmp_path):
    with KVBoost.from_pretrained(folder, disk_cache_dir=tmp_path) as engine:
        assert engine.kernels == "pytorch"
        engine.warm(PROMPT)
    next(tmp_path.rglob(INDEX_NAME)).write_bytes(b"not a database" * 100)
    with KVBoost.from_pretrained(folder, disk_cache_dir=tmp_path) as engine:
        assert engine.generate([*PROMPT, 1], 1).cached_tokens == len(PROMPT)
    assert not [x for x in psutil.Process().open_files() if Path(x.path).is_relative_to(tmp_path)]
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize("change", ["write", "delete"])
def test_a_record_is_changed_once_its_reader_has_closed_it(tmp_path, monkeypatch, change):
    cache = CacheFolder(tmp_path)
    with cache.locked():
        cache.write("a.kv", b"old")
        with (cache.path / "a.kv").open("rb") as reader:
            monkeypatch.setattr("time.sleep", lambda _: reader.close())
            cache.write("a.kv", b"new") if change == "write" else cache.delete(["a.kv"])
            assert reader.closed
    assert cache.read("a.kv") == (b"new" if change == "write" else None)


def test_offloading_changes_no_logit(serve, model, tmp_path):
    expected = serve().generate(PROMPT, 3)
    budgets = {
        "weight_budget": least_weight_budget(serve, model),
        "kv_budget": least_kv_budget(serve),
    }
    engine = serve(spill_dir=tmp_path, **budgets)
    result = engine.generate(PROMPT, 3)
    assert engine.support.streamed_layers
    assert result.token_ids == expected.token_ids
    torch.testing.assert_close(
        result.first_token_logits, expected.first_token_logits, atol=1e-4, rtol=0
    )


def test_tensor_parallel_is_refused(folder):
    with pytest.raises(OptionError, match="tensor_parallel does not run on Windows"):
        KVBoost.from_pretrained(folder, tensor_parallel=2)


def test_a_benchmarks_peer_is_suspended_and_killed_with_its_children(tmp_path, tokenizer):
    (script := tmp_path / "engine.py").write_text(
        "import subprocess\n"
        "class Engine:\n"
        "    version, child = '1', subprocess.Popen(['sleep', '600'])\n"
        "    def generate(self, prompts, count): yield from range(count)\n"
    )
    peer = WorkerPeer(WorkerSpec("peer", "", Path(sys.executable), script), tokenizer)
    try:
        (child,) = psutil.Process(peer._process.pid).children()
        assert peer.complete([1], 2) == [0, 1]
        until(lambda: child.status() == psutil.STATUS_STOPPED)
    finally:
        peer.close()
    until(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)


def test_benchmarks_measure_peak_memory(monkeypatch):
    holds_memory = "import time; x = b'1' * 10**8; print(1); time.sleep(2)"
    assert first_output("it", ["-c", holds_memory], None)[1] > 1e8
    monkeypatch.setattr(Path, "exists", lambda _: False)  # /proc
    assert peak_memory() > 1e8
