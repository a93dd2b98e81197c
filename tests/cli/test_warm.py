import json

from kvboost import KVBoost
from tests.models import text


def flags(options):
    return [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]


def test_a_folder_is_warmed_inspected_and_cleared(kvboost, folder, lasting, tmp_path):
    notes, words = tmp_path / "notes", "The keeper wrote down the wind and the tide. " * 5
    (notes / "deep").mkdir(parents=True)
    (notes / "deep/a.txt").write_text(words, "utf-16")
    (notes / "long.md").write_text("".join(f"{n} " for n in range(1200)))  # longer than the context
    (notes / "picture.png").write_bytes(b"\x89PNG\0")
    (notes / "blank.txt").touch()
    (notes / ".hidden").write_text("secret")
    code, out, err = kvboost("warm", notes, "--model", folder, "--json", *flags(lasting))
    assert (code, json.loads(out)["files"], json.loads(out)["tokens"]) == (0, 2, 226 + 4891)
    assert "picture.png holds NUL bytes" in err
    assert "blank.txt is empty" in err
    assert KVBoost.from_pretrained(folder, **lasting).explain(f"{words}?").cached_tokens == 226

    def survey(command):
        code, out, _ = kvboost("cache", command, "--json", *flags(lasting))
        (found,) = json.loads(out).values()
        assert (code, found["damaged"]) == (0, [])
        assert found["tokens"] * 384 <= found["bytes"] <= found["tokens"] * 400
        return found["tokens"]

    assert [survey(each) for each in ("info", "verify", "clear", "info")] == [5117, 5117, 5117, 0]


def test_warm_says_so_when_the_text_did_not_fit(kvboost, folder, tmp_path):
    (file := tmp_path / "a.txt").write_text("x" * 1000)
    given = {"model": folder, "disk_cache_dir": tmp_path, "max_disk_bytes": "100kB"}
    code, _, err = kvboost("warm", file, *flags(given))
    assert (code, "Not all text was stored" in err) == (1, True)


def test_shared_passages_are_warmed_once_for_all_keys(kvboost, folder, tmp_path):
    (file := tmp_path / "note\n\u202e.txt").write_text(
        "".join(chr(33 + token % 90) for token in text(0, 208))
    )
    (tmp_path / "empty\n\u202e.txt").write_text("")
    given = "--model", folder, "--disk-cache-dir", tmp_path / ".kv", "--api-key=a", "--api-key=b"
    code, out, err = kvboost("warm", tmp_path, *given, "--shared", "--passages", "--json")
    assert (code, json.loads(out)["tokens"]) == (0, 209)
    assert ("\u202e" in err, err.count(r"\n\u202e.txt")) == (False, 2)
    with KVBoost.from_pretrained(folder, disk_cache_dir=tmp_path / ".kv") as engine:
        prompt = f"Notes: {file.read_text()} When did it come in?"
        assert engine.explain(prompt, cache_salt="any").moved_tokens > 150
