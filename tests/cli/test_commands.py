import json
import subprocess
import sys
from dataclasses import fields

import pytest

from kvboost import GenerationResult, KVBoost
from kvboost.bench.speed.workloads import NAMES
from kvboost.cli.terminal import printable
from tests.models import REAL


@pytest.mark.parametrize(
    "command", [[], ["generate"], ["audit"], ["calibrate"], ["bench", "quality"]]
)
def test_help_does_not_import_torch(command):
    arguments = [sys.executable, "-X", "importtime", "-m", "kvboost", *command, "--help"]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert "Usage: kvboost" in done.stdout
    assert "typer" in done.stderr
    assert " torch" not in done.stderr


def test_generate_takes_an_argument_a_file_or_standard_input(kvboost, folder, tmp_path):
    expected = KVBoost.from_pretrained(folder).generate("é\nb", 9, do_sample=True, seed=3)
    flags = ["generate", "--model", folder, "--max-new-tokens", 9, "--do-sample", "--seed", 3]
    (tmp_path / "prompt").write_bytes("é\r\nb".encode("utf-16"))
    assert kvboost(*flags, "--file", tmp_path / "prompt")[:2] == (0, expected.output_text + "\n")
    assert kvboost(*flags, stdin="é\nb".encode())[:2] == (0, expected.output_text + "\n")
    result = json.loads(kvboost(*flags, "--json", "--stop", "xy", "--stop", "yz", "é\nb")[1])
    assert list(result) == [each.name for each in fields(GenerationResult)]
    assert result["token_ids"] == expected.token_ids


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate"], "empty"),
        (["generate", "a", "--file", "f"], "not both"),
        (["generate", "--file", "absent.txt"], "cannot read absent.txt"),
        (["generate", "--file", "/dev/zero"], "larger than the limit"),
        (["generate", "a", "--mode", "fast"], "mode must be one of"),
        (["generate", "a", "--recompute-ratio", "2"], "recompute_ratio must be"),
        (["generate", "a", "--model", "gpt2", "--strict"], "not rotary"),
        (["generate", "a", "--model", "/no/\x1b[2J"], r"/no/\x1b[2J is neither"),
        (["generate", "a" * 5000], "5,001 tokens"),
        (["generate", "a", "--top-q", "1"], "--top-q"),
        (["bench", "quality", "--task", "qa"], "needs a file"),
        (["bench", "quality", "--task", "trace"], "give --trace"),
        (["bench", "quality", "--ratio", "2"], "recompute_ratio must be"),
        (["bench", "quality", "--plot", "/no/such/plot.png"], "folder that exists"),
        (["bench", "quality", "--notebook", __file__], "cannot keep answers"),
        (["explain", "a"], "--prompts or --warm"),
        (["audit", __file__, "--model", "gpt2"], "line 1: not JSON"),
        (["bench", "--workload", "hot"], "--workload must be one of"),
        (["bench", "--peer", "vllm"], "needs --vllm-python"),
        (["bench", "--openvino-python", "/no/python"], "must be a Python interpreter"),
        (["bench", "--json", "quality", "f"], "after `quality`"),
        (["bench", "quality", __file__], "line 1: not JSON"),
    ],
)
def test_bad_input_exits_2_with_one_message(kvboost, folder, monkeypatch, arguments, message):
    monkeypatch.setenv("KVBOOST_MODEL", str(folder))
    code, out, err = kvboost(*arguments)
    assert (code, out, err.count("Error")) == (2, "", 1)
    assert message in err


def test_control_characters_are_escaped():
    assert printable("a\x1b[2J\r\x9b\tb\né") == "a\\x1b[2J\\r\\x9b\tb\né"


def test_the_demo_shows_each_kind_of_reuse(kvboost):
    code, out, _ = kvboost("demo", "--model", REAL)
    _, cold, same, header, shuffled = out.split("\n\n")
    assert code == 0
    assert "█ 0 exact" in cold
    for scene in (cold, same):
        assert "(exact; the same answer" in scene
    for scene in (header, shuffled):
        assert "(approximate" in scene
        assert "▓" * 40 in scene
    assert out.count("with no cache: ") >= 4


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


def test_a_process_that_generates_leaves_its_output_and_its_kv(folder, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    command = [sys.executable, "-m", "kvboost", "generate", "A prompt to store", "--json"]
    command += ["--model", folder, "--max-new-tokens", "1", "--disk-cache-dir", tmp_path]
    ended = subprocess.run(command, capture_output=True, check=True)
    assert (json.loads(ended.stdout)["generated_tokens"], ended.stderr) == (1, b"")
    assert list(tmp_path.glob("*/*.kv"))
