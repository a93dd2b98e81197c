import gzip
import json
import subprocess
import sys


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


def test_simulate_reads_prompts_and_says_how_much_memory(kvboost, folder, tmp_path):
    (file := tmp_path / "prompts").write_text(f'"{"a" * 99}"\n' * 2)
    code, out, _ = kvboost("simulate", file, "--model", folder, "--cache-tokens", 10_000_000)
    assert (code, out.split()[-5:]) == (0, ["3.84", "GB", *["49.5%"] * 3])


def test_synthetic_traffic_differs_in_how_well_it_caches(kvboost):
    def found(kind):
        given = "--traffic", kind, "--requests", 100, "--cache-tokens", 20_000, "--json"
        return json.loads(kvboost("simulate", *given)[1])["found_ratio"]

    assert 0.15 < found("uniform") < 0.25 < found("zipf") < found("bursty")


def test_it_does_not_import_torch_without_a_model():
    command = [sys.executable, "-X", "importtime", "-m", "kvboost", "simulate", "--traffic=zipf"]
    done = subprocess.run([*command, "--requests=2"], capture_output=True, text=True, check=True)
    assert "hits anywhere" in done.stdout
    assert " torch" not in done.stderr
