import json

import pytest

from kvboost.bench.speed.workloads import NAMES


def test_bench_compares_every_workload_on_the_same_outputs(kvboost, folder):
    flags = "--passages", 3, "--rounds", 2, "--peer", "transformers", "--json"
    flags += "--recompute-strategy", "selective"  # to `auto`, single bytes look like records
    code, out, _ = kvboost("bench", "--model", folder, *flags)
    outcomes = {each["workload"]: each for each in json.loads(out)["race"]}
    assert (code, tuple(outcomes)) == (0, NAMES)
    for name, outcome in outcomes.items():
        peer = outcome["peers"]["transformers"]
        assert (outcome["reused"] > 0.6) == (name not in ("cold", "short"))
        assert outcome["exact"] == (name not in ("header", "rag"))
        assert outcome["divergence"] < 0.01 or not outcome["exact"]
        assert outcome["speedup"] == peer["median"] / outcome["kvboost"]["median"]


def test_bench_reports_a_peer_that_fails_and_goes_on(kvboost, folder, tmp_path):
    (python := tmp_path / "python").write_text("#!/bin/sh\necho no such module >&2; exit 1")
    python.chmod(0o700)
    flags = "--openvino-python", python, "--vllm-python", python, "--export-dir", tmp_path
    flags += "--part", "race", "--part", "accuracy", "--workload", "short", "--passages", 1
    code, out, _ = kvboost("bench", "--model", folder, "--peer", "none", *flags, "--json")
    result = json.loads(out)
    assert (code, result["race"][0]["peers"]) == (0, {})
    assert result["accuracy"][0]["divergence"] < 0.01
    assert [name.split(",")[0] for name in result["failures"]] == ["OpenVINO", "vLLM", "vLLM"]
    assert all(error.endswith("no such module") for error in result["failures"].values())


def test_bench_quick_runs_every_part(kvboost, folder, tmp_path):
    flags = "--model", folder, "--sweep-model", folder, "--plot", tmp_path / "p.png"
    code, out, err = kvboost("bench", "--quick", *flags)
    assert code == 0
    for title in (
        "Comparison with peer engines",
        "One request",
        "By prompt length",
        "Cache miss",
        "Matching",
        "Memory",
        "roofline",
    ):
        assert title in out
    assert ("llama.cpp" in out) != ("llama.cpp is left out" in err)
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "flags", [("--part", "x"), ("--peer", "x"), ("--plot", "p.png", "--part", "lengths")]
)
def test_bench_refuses_bad_flags_before_a_model_loads(kvboost, flags):
    code, _, err = kvboost("bench", "--model", "no such model", *flags)
    assert (code, flags[0] in err) == (2, True)
