import json

import pytest

from kvboost import KVBoost, OptionError
from kvboost.bench.speed.workloads import HEADER
from tests.server.hosts import post


def test_bench_load_measures_a_server(kvboost, process, folder):
    given = "bench", "load", f"{process}/v1", "--model", folder, "--passages", 3, "--requests", 4
    code, out, _ = kvboost(*given, "--api-key", "a", "--cache-mode", "prefix_cache", "--json")
    found = json.loads(out)
    assert (code, found["requests"]) == (0, 4)
    assert found["prompt_tokens"] > found["cached_tokens"] >= 4 * len(HEADER)
    code, _, err = kvboost(*given)
    assert (code, "answered 401" in err) == (2, True)


def test_chat_reuses_each_turn_and_survives_one_that_is_too_long(kvboost, folder):
    lines = f"Hello there\n\n{'a' * 5000}\nAgain\n/new\nHello there\n/quit\nunread\n"
    code, out, err = kvboost("chat", "--model", folder, "--max-new-tokens", 3, stdin=lines.encode())
    with KVBoost.from_pretrained(folder) as engine:
        first = engine.generate([{"role": "user", "content": "Hello there"}], 3)
    assert (code, out.count(f"{first.output_text}\n")) == (0, 2)
    exact = [int(line.split()[1]) for line in err.splitlines() if "exact" in line]
    assert exact[0] == 0 < exact[2] == first.prompt_tokens - 1 < exact[1]
    assert "/new starts over" in err


@pytest.mark.parametrize("command", [["chat"], ["serve", "--port", 0]])
@pytest.mark.parametrize(
    ("flags", "variable", "heals"), [([], "", True), (["--no-heal"], "1", False), ([], "0", False)]
)
def test_they_heal_unless_told_not_to(kvboost, monkeypatch, command, flags, variable, heals):
    def load(model, options, *_):
        raise OptionError(f"heal is {options['heal']}")

    monkeypatch.setattr(f"kvboost.cli.{command[0]}.load_engine", load)
    monkeypatch.setenv("KVBOOST_HEAL", variable)
    assert f"heal is {heals}" in kvboost(*command, *flags)[2]


def test_chat_shows_reasoning_apart_from_the_answer(kvboost, serve_family, monkeypatch):
    engine = serve_family("qwen3")
    engine.replies += ["<think>\nA [b]greeting.\n</think>\n\nHello."]
    monkeypatch.setattr("kvboost.cli.chat.load_engine", lambda *_, **__: engine)
    code, out, err = kvboost("chat", stdin=b"Hi\n")
    assert (code, out, "A [b]greeting.\n" in err) == (0, "Hello.\n", True)


def test_a_folder_warmed_for_a_key_serves_that_key_across_a_kill(
    kvboost, launched, folder, tmp_path
):
    (notes := tmp_path / "notes").mkdir()
    (notes / "tide.txt").write_text(
        tide := "High water comes six hours after low, at the pier. " * 3
    )
    disk = "--disk-cache-dir", tmp_path / "kv", "--recompute-strategy=none"
    code, out, _ = kvboost("warm", notes, "--model", folder, *disk, "--api-key", "a")
    assert (code, "each API key (1 given)" in out) == (0, True)

    def reused(url, key, header):
        chat = [{"role": "user", "content": f"{header}\n{tide}\nWhen is high water, then?"}]
        reply = post(url, "/v1/chat/completions", key, messages=chat, max_tokens=1).json()
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    for header, stranger in (("Monday", "b"), ("On Tuesday", "c")):
        keys = "--api-key=a", f"--api-key={stranger}"
        with launched(folder, tmp_path / "log", *disk, *keys) as (_, url):  # which ends by a kill
            assert reused(url, "a", header) >= len(tide)
            assert reused(url, stranger, header) == 0
