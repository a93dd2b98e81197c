from tests.models import text


def test_verify_names_damage_and_repairs_it(kvboost, serve, tmp_path):
    with serve(disk_cache_dir=tmp_path) as engine:
        engine.warm(text(0, 300))
    path = next(tmp_path.rglob("*.kv"))
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    code, out, _ = kvboost("cache", "verify", "--disk-cache-dir", tmp_path)
    assert (code, path.name in out, path.exists()) == (1, True, True)
    assert out.startswith("Checked")
    assert "damaged" not in kvboost("cache", "info", "--disk-cache-dir", tmp_path)[1]
    assert "has no chunks" in kvboost("cache", "verify", "--disk-cache-dir", path.parent)[1]
    assert kvboost("cache", "verify", "--repair", "--disk-cache-dir", tmp_path)[0] == 0
    assert (path.exists(), len(list(tmp_path.rglob("*.kv")))) == (False, 2)


def test_clear_deletes_every_batch_of_records(kvboost, serve, tmp_path, monkeypatch):
    monkeypatch.setattr("kvboost.cache.store.maintenance.DELETE_BATCH", 2)
    with serve(disk_cache_dir=tmp_path) as engine:
        assert engine.warm(text(0, 600)) == 5
    assert kvboost("cache", "clear", "--disk-cache-dir", tmp_path)[0] == 0
    assert not [*tmp_path.rglob("*.kv")]


def test_the_environment_alone_never_clears_a_remote_cache(kvboost, valkey, monkeypatch):
    monkeypatch.setenv("KVBOOST_REMOTE_CACHE", valkey.url)
    code, _, err = kvboost("cache", "clear")
    assert (code, "name it with --remote-cache" in err) == (2, True)
