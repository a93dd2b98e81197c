"""The disk tier works from its index, and the index follows the files."""

import shutil

import pytest

from kvboost.cache.store.disk_index import INDEX_NAME
from kvboost.cache.store.folder import CacheFolder
from tests.models import text

DOCUMENT = text(0, 300)


def found(engine, prompt=DOCUMENT):
    explanation = engine.explain([*prompt, *[1] * 16], 1)
    return explanation.cached_tokens + explanation.repaired_tokens


@pytest.fixture
def filled(serve, tmp_path):
    with serve(disk_cache_dir=tmp_path / "kv", chunk_size=49) as engine:
        for seed in range(8):
            engine.warm(text(seed, 300))
    return tmp_path / "kv"


def test_a_restart_a_hit_and_an_evicting_write_list_nothing_and_read_only_what_they_need(
    serve, filled, monkeypatch, caplog
):
    quota, headers = sum(x.stat().st_size for x in filled.rglob("*.kv")), set()
    read = CacheFolder.read_header_bytes
    monkeypatch.setattr(CacheFolder, "names", None)
    monkeypatch.setattr(CacheFolder, "read_header_bytes", lambda *x: headers.add(x[1]) or read(*x))
    engine = serve(disk_cache_dir=filled, max_disk_bytes=quota)
    assert engine.cache_stats()["tiers"]["disk"]["tokens"] == 2400
    assert (found(engine), found(engine, [7, *text(1, 300)]), len(headers)) == (300, 300, 14)
    engine.warm(text(9, 300))
    engine.flush()
    assert engine.cache_stats()["tiers"]["disk"]["displaced"] > 0
    assert not caplog.records


@pytest.mark.parametrize(
    "damage",
    [
        lambda index: shutil.rmtree(index.parent),
        lambda index: index.write_bytes(b"not a database" * 100),
        lambda index: index.write_bytes(index.read_bytes()[:5000]),
    ],
)
def test_a_missing_or_damaged_index_is_rebuilt(serve, filled, damage):
    damage(next(filled.rglob(INDEX_NAME)))
    assert found(serve(disk_cache_dir=filled)) == 300


def test_a_running_engine_sees_files_that_are_copied_in_or_deleted(serve, filled, tmp_path):
    engine = serve(disk_cache_dir=tmp_path / "other")
    engine.warm(text(9, 50))
    engine.flush()
    for path in filled.rglob("*.kv"):
        shutil.copy(path, tmp_path / "other" / "kvboost-v1")
    assert found(engine) == 300
    engine.flush()
    shutil.rmtree(tmp_path / "other")
    for _ in range(2):  # the first use finds them gone
        engine.warm(DOCUMENT)
        engine.flush()
    assert found(serve(disk_cache_dir=tmp_path / "other")) == 300


def test_a_read_only_folder_is_indexed_in_memory(serve, filled, monkeypatch):
    monkeypatch.setattr(CacheFolder, "writable_file", lambda *_: None)
    monkeypatch.setattr(CacheFolder, "locked", None)
    assert found(serve(disk_cache_dir=filled)) == 300


def test_engines_that_evict_each_others_chunks_warn_of_nothing(serve, tmp_path, caplog):
    options = {"disk_cache_dir": tmp_path, "max_disk_bytes": 500_000, "max_cache_bytes": 768 * 320}
    engines = [serve(**options) for _ in "ab"]
    for seed in [*range(5)] * 2:
        engines[seed % 2].generate(text(seed, 300), 1)
        engines[seed % 2].flush()
    assert sum(x.cache_stats()["tiers"]["disk"]["lost"] for x in engines) > 0
    assert not caplog.records


def test_a_reset_deletes_chunks_that_were_never_looked_up_and_their_tokens(serve, filled):
    serve(disk_cache_dir=filled).reset_cache()
    assert not [*filled.rglob("*.kv")]
    tokens = b"".join(token.to_bytes(4, "little") for token in DOCUMENT[:8])
    assert not any(tokens in path.read_bytes() for path in filled.rglob("*") if path.is_file())


def test_a_file_that_arrives_while_the_folder_is_listed_is_indexed_later(
    serve, filled, tmp_path, monkeypatch
):
    late, names = next(filled.rglob("*.kv")), CacheFolder.names
    aside = [late.rename(tmp_path / "aside")]
    monkeypatch.setattr(
        CacheFolder, "names", lambda x: (names(x), aside and aside.pop().rename(late))[0]
    )
    serve(disk_cache_dir=filled)
    assert serve(disk_cache_dir=filled).cache_stats()["tiers"]["disk"]["tokens"] == 2400
