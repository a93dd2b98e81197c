"""`warm`, `cache`, `simulate` and `bench restart`."""

import gzip
import json
import random

import pytest

from kvboost import KVBoost
from kvboost.bench.simulate.replay import Replay
from kvboost.bench.simulate.traffic import TracedRequest
from kvboost.options import GenerationMode, Options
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


def test_warm_says_so_when_the_text_did_not_fit(kvboost, folder, tmp_path):
    (file := tmp_path / "a.txt").write_text("x" * 1000)
    given = {"model": folder, "disk_cache_dir": tmp_path, "max_disk_bytes": "100kB"}
    code, _, err = kvboost("warm", file, *flags(given))
    assert (code, "Not all text was stored" in err) == (1, True)


def test_the_environment_alone_never_clears_a_remote_cache(kvboost, valkey, monkeypatch):
    monkeypatch.setenv("KVBOOST_REMOTE_CACHE", valkey.url)
    code, _, err = kvboost("cache", "clear")
    assert (code, "name it with --remote-cache" in err) == (2, True)


@pytest.mark.parametrize(
    ("arguments", "content", "message"),
    [
        (["warm", "F"], "text", "nothing would outlast"),
        (["warm", "F", "--disk-cache-dir", "D"], " ", "not a file with text"),
        (["warm", "F", "--disk-cache-dir", "D", "--ttl", "0"], "text", "--ttl must"),
        (["warm", "F", "--disk-cache-dir", "D", "--api-key", ""], "text", "a key must be"),
        (["cache", "info"], "", "give --disk-cache-dir"),
        (["cache", "clear", "--disk-cache-dir", "D"], "", "there is no folder"),
        (["bench", "--disk-cache-dir", "D"], "", "needs an empty cache"),
        (["demo", "--disk-cache-dir", "D"], "", "needs an empty cache"),
        (["simulate"], "", "either a file or --traffic"),
        (["simulate", "--traffic", "zipf", "--eviction", "importance"], "", "--eviction must"),
        (["simulate", "F"], '"a prompt"', "give --model"),
        (["simulate", "F"], '{"pieces": [[1, 5]]}\n{"pieces": [[1, -5]]}', "line 2"),
        (["simulate", "F"], '{"pieces": [[1, 99999999999]]}', "from 1 to"),
        (["simulate", "F"], '{"pieces": [[1, 5]], "output_tokens": "9"}', "output_tokens"),
        (["simulate", "F"], gzip.compress(b'{"pieces": []}')[:-6], "damaged gzip"),
        (["simulate", "F"], gzip.compress(b" " * (65 << 20), 1), "larger than the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_one_message(kvboost, tmp_path, arguments, content, message):
    (file := tmp_path / "file").write_bytes(
        content.encode() if isinstance(content, str) else content
    )
    places = {"F": file, "D": tmp_path / "absent"}
    code, out, err = kvboost(*(places.get(each, each) for each in arguments))
    assert (code, out, message in err) == (2, "", True)


def test_simulate_counts_a_trace(kvboost, tmp_path):
    orders = ["sab", "sba", "scb"]
    lines = [
        {"pieces": [*([p, 100] for p in order), [n, 20.0]], "output_tokens": 9.0}
        for n, order in enumerate(orders)
    ]
    (trace := tmp_path / "trace.gz").write_bytes(
        gzip.compress("\n".join(map(json.dumps, lines)).encode())
    )
    sizes = "--cache-tokens", 5000, "--cache-tokens", 300
    code, out, _ = kvboost("simulate", trace, *sizes, "--json", "--plot", tmp_path / "hits.png")
    found = json.loads(out)
    assert (code, found["found_ratio"], found["prefix_ratio"]) == (0, 500 / 960, 200 / 960)
    assert (found["sizes"][1]["refused"], found["sizes"][1]["found_ratio"]) == (3, 0)
    assert (tmp_path / "hits.png").read_bytes().startswith(b"\x89PNG")


def test_a_move_too_small_to_be_worthwhile_is_found_but_not_used():
    replay = Replay(5000, Options(), GenerationMode.CHUNK_KV_REUSE)
    for pieces in ([(0, 100)], [(1, 450), (0, 100), (2, 450)]):
        replay.serve(TracedRequest(pieces, 0))
    assert (replay.found, replay.used) == (100, 0)


def test_simulate_reads_prompts_and_says_how_much_memory(kvboost, folder, tmp_path):
    (file := tmp_path / "prompts").write_text(f'"{"a" * 99}"\n' * 2)
    code, out, _ = kvboost("simulate", file, "--model", folder, "--cache-tokens", 10_000_000)
    assert (code, out.split()[-5:]) == (0, ["3.84", "GB", *["49.5%"] * 3])


def test_synthetic_traffic_differs_in_how_well_it_caches(kvboost):
    def found(kind):
        given = "--traffic", kind, "--requests", 100, "--cache-tokens", 20_000, "--json"
        return json.loads(kvboost("simulate", *given)[1])["found_ratio"]

    assert 0.15 < found("uniform") < 0.25 < found("zipf") < found("bursty")


@pytest.mark.parametrize("eviction", ["auto", "lru"])
def test_the_simulator_finds_what_the_engine_finds(serve, eviction):
    options = {"chunk_size": 32, "eviction": eviction, "recompute_strategy": "none"}
    engine = serve(max_cache_bytes=768 * 900, **options)
    replay = Replay(900, Options(**options), GenerationMode.CHUNK_KV_REUSE)
    chance, simulated, real = random.Random(0), [], []
    for number in range(60):
        passages = chance.choices(range(14), [1 / rank for rank in range(1, 15)], k=3)
        prompt = [token for seed in (99, *passages) for token in text(seed, 60)] + text(
            100 + number, 20
        )
        result = engine.generate(prompt, 10, ignore_eos=True)
        real.append(result.cached_tokens + result.repaired_tokens)
        replay.serve(TracedRequest(engine._client.inputs.encoder.encode(prompt), 10))
        simulated.append(replay.used - sum(simulated))
    assert engine.cache_stats()["evictions"] > 100
    assert simulated == real


def test_bench_restart_measures_a_new_process(kvboost, folder):
    given = "--model", folder, "--rounds", 1, "--passages", 2, "--json"
    code, out, _ = kvboost("bench", "restart", *given)
    found = {(each["workload"], each["tier"]): each for each in json.loads(out)["outcomes"]}
    assert (code, len(found)) == (0, 4)
    assert found["document", "disk"]["same_logits"]
    assert found["rag", "disk"]["reused"] == found["rag", "memory"]["reused"] > 0.3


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
