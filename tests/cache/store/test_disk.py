import shutil
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.models import assert_as_stock, text, tiny_model

SAMPLE = Path(__file__).with_name("format-1")


def files(folder):
    return sorted(folder.rglob("*.kv"), key=lambda path: path.stat().st_mtime_ns)


def size(folder):
    return sum(path.stat().st_size for path in files(folder))


def sample_model():
    """Its weights come from no random generator, which a release of PyTorch might change."""
    model = tiny_model(num_hidden_layers=1, num_key_value_heads=1, head_dim=4)
    for _, weight in sorted(model.named_parameters()):
        for_each = (n * n % 251 - 125 for n in range(weight.numel()))
        weight.copy_(weight.new_tensor(list(for_each)).view(weight.shape) / 512)
    return model


@pytest.mark.parametrize("bits", [16, 8, 4])
def test_the_sample_of_format_1_opens(serve, tmp_path, bits):
    """It holds `text(0, 40)` in chunks of 32 under the salt "sample". Never write it anew."""
    shutil.copytree(SAMPLE, tmp_path, dirs_exist_ok=True)
    engine = serve(sample_model(), disk_cache_dir=tmp_path, kv_cache_bits=bits)
    result = engine.generate(text(0, 41), 1, cache_salt="sample")
    expected = engine.generate(text(0, 41), 1, "baseline").first_token_logits
    assert result.cached_tokens == 40
    assert (result.first_token_logits - expected).abs().max() < {16: 1e-5, 8: 2e-4, 4: 3e-3}[bits]


def test_files_are_private(serve, tmp_path):
    with serve(disk_cache_dir=tmp_path / "new") as engine:
        engine.warm(text(0, 50), cache_salt="a secret")
    made = list(tmp_path.rglob("*"))
    assert {stat.S_IMODE(path.stat().st_mode) for path in made} == {0o700, 0o600}
    assert b"a secret" not in files(tmp_path)[0].read_bytes()


def test_the_quota_counts_what_is_there_and_spares_what_was_used(serve, tmp_path):
    with serve(disk_cache_dir=tmp_path) as first:
        for seed in range(4):
            first.warm(text(seed, 100))
            first.flush()
    quota = size(tmp_path)
    with serve(disk_cache_dir=tmp_path, max_disk_bytes=quota) as second:
        second.generate(text(0, 100), 1)
        second.warm(text(4, 100))
    with serve(tiny_model("qwen2"), disk_cache_dir=tmp_path, max_disk_bytes=quota) as other:
        other.warm(text(5, 100))
    assert size(tmp_path) == quota
    third = serve(disk_cache_dir=tmp_path)
    assert [third.explain(text(n, 101)).cached_tokens for n in range(5)] == [100, 0, 0, 100, 100]
    serve(disk_cache_dir=tmp_path, max_disk_bytes=quota // 2)
    assert size(tmp_path) == quota // 2


def test_a_chunk_larger_than_the_quota_is_left_out(serve, tmp_path):
    with serve(disk_cache_dir=tmp_path, max_disk_bytes=20_000) as engine:
        engine.warm(text(0, 10))
        engine.warm(text(1, 100))
    assert 7000 < size(tmp_path) < 9000


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    "damage",
    [
        Path.unlink,
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-1]),
        lambda path: flip(path, 200),
        lambda path: flip(path, -1),
        lambda path: shutil.copy(files(path.parent)[-3], path),
    ],
)
def test_a_damaged_or_missing_file_is_a_miss_and_is_replaced_and_only_damage_warns(
    serve, model, tmp_path, caplog, damage
):
    with serve(disk_cache_dir=tmp_path, chunk_size=50) as first:
        first.warm(text(0, 200))
    engine = serve(disk_cache_dir=tmp_path, chunk_size=50)
    for path in files(tmp_path)[:2]:  # a text's end counts as the older part
        damage(path)
    result = engine.generate(text(0, 200), 1)
    assert (result.cached_tokens, len(caplog.records)) == (100, damage is not Path.unlink)
    assert_as_stock(model, text(0, 200), result)
    engine.close()
    assert serve(disk_cache_dir=tmp_path).generate(text(0, 200), 1).cached_tokens == 199


def test_a_newer_format_is_left_untouched(serve, tmp_path, caplog):
    (tmp_path / "kvboost-v2").mkdir()
    engine = serve(disk_cache_dir=tmp_path)
    engine.warm(text(0, 50))
    engine.reset_cache()
    assert [path.name for path in tmp_path.rglob("*")] == ["kvboost-v2"]
    assert "has format 2" in caplog.text


def test_files_of_others_are_never_deleted(serve, tmp_path):
    own, name = tmp_path / "kvboost-v1", f"{'0' * 32}-{'0' * 32}.kv"
    own.mkdir()
    others = [tmp_path / "notes.txt", tmp_path / name, own / "mine.kv"]
    for path in others:
        path.write_bytes(bytes(100_000))
    (own / name).symlink_to(others[0])
    engine = serve(disk_cache_dir=tmp_path, max_disk_bytes=50_000)
    for seed in range(3):
        engine.warm(text(seed, 50))
    engine.flush()
    engine.reset_cache()
    assert [path.stat().st_size for path in (*others, own / name)] == [100_000] * 4


def test_a_program_that_never_closes_its_engine_loses_no_write(folder, tmp_path):
    program = f"""
import kvboost
options = dict(disk_cache_dir={str(tmp_path)!r}, chunk_size=4)
engine = kvboost.KVBoost.from_pretrained({str(folder)!r}, **options)
engine.warm(list(range(200)) * 4)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    assert len(files(tmp_path)) == 200


def test_a_full_folder_keeps_the_prefix_that_the_pool_serves(serve, tmp_path):
    with serve(disk_cache_dir=tmp_path, max_disk_bytes=768 * 1500) as engine:
        for seed in range(1, 30):
            engine.generate(text(0, 256) + text(seed, 100), 1)
            engine.flush()
        assert engine.cache_stats()["tiers"]["disk"]["stored_tokens"] == 256 + 29 * 100
    prompt = text(0, 256) + text(29, 100)
    assert serve(disk_cache_dir=tmp_path).generate(prompt, 1, "prefix_cache").cached_tokens == 355


def test_writers_that_share_a_folder_hold_its_quota_together(serve, tmp_path):
    engines = [serve(disk_cache_dir=tmp_path, max_disk_bytes=50_000, chunk_size=4) for _ in "ab"]
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda n: engines[n].warm(text(n, 800)), range(2)))
    for engine in engines:
        engine.flush()
        assert engine.cache_stats()["tiers"]["disk"]["failures"] == 0
    assert 45_000 < size(tmp_path) <= 50_000


def test_an_unreadable_file_costs_only_itself(serve, tmp_path, monkeypatch):
    with serve(disk_cache_dir=tmp_path) as first:
        for seed in range(3):
            first.warm(text(seed, 100))
            first.flush()
    bad, opens = files(tmp_path)[0], Path.open
    monkeypatch.setattr(
        Path,
        "open",
        lambda path, *how, **more: opens(tmp_path if path == bad else path, *how, **more),
    )
    engine = serve(disk_cache_dir=tmp_path)
    assert [engine.explain(text(seed, 101)).cached_tokens for seed in range(3)] == [0, 100, 100]
