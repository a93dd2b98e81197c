import gzip
import json
import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    "command", [[], ["generate"], ["audit"], ["calibrate"], ["bench", "quality"]]
)
def test_help_does_not_import_torch(command):
    arguments = [sys.executable, "-X", "importtime", "-m", "kvboost", *command, "--help"]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert "Usage: kvboost" in done.stdout
    assert "typer" in done.stderr
    assert " torch" not in done.stderr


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


@pytest.mark.parametrize(
    ("arguments", "content", "message"),
    [
        (["warm", "F"], "text", "needs a persistent cache"),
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


def test_a_process_that_generates_leaves_its_output_and_its_kv(folder, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    script = "from kvboost.cli import run; run()"  # as the installed `kvboost` script does
    command = [sys.executable, "-c", script, "generate", "A prompt to store", "--json"]
    command += ["--model", folder, "--max-new-tokens", "1", "--disk-cache-dir", tmp_path]
    ended = subprocess.run(command, capture_output=True, check=True)
    assert (json.loads(ended.stdout)["generated_tokens"], ended.stderr) == (1, b"")
    assert list(tmp_path.glob("*/*.kv"))
