"""Features in combination, each through the server, against a plain engine."""

import random
from itertools import combinations

import pytest

from kvboost import KVBoost
from tests.adapters import save_adapter
from tests.awq_files import write_awq
from tests.model.test_streaming import least_budget
from tests.models import assert_no_leak, text, tiny_model
from tests.server.hosts import hosted, post, until

FEATURES = "window awq adapter quantized disk remote streamed paged lookup draft idle salt tight"


def covering(features, seed=0):
    """Seeded sets of features in which every two meet."""
    chance, unmet, sets = random.Random(seed), set(combinations(features, 2)), []
    while unmet:
        tries = ([x for x in features if chance.random() < 0.5] for _ in range(30))
        sets.append(best := max(tries, key=lambda own: len(unmet & set(combinations(own, 2)))))
        unmet -= set(combinations(best, 2))
    return sets


@pytest.mark.parametrize("chosen", covering(FEATURES.split()), ids="+".join)
def test_features_work_together(chosen, tmp_path, tokenizer, valkey, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    model, path = (
        tiny_model("qwen2" if "window" in chosen else "llama", intermediate_size=96),
        tmp_path / "m",
    )
    if "awq" in chosen:
        write_awq(model, tokenizer, path)
    else:
        model.save_pretrained(path), tokenizer.save_pretrained(path)
    save_adapter(model, tmp_path / "a")

    def serve(_=None, **options):
        engine = KVBoost.from_pretrained(path, **options)
        engine.load_adapter("a", tmp_path / "a")
        return engine

    options = {
        "speculation": "auto" if {"lookup", "draft"} & set(chosen) else "off",
        "max_cache_bytes": "5MB",
    }
    for feature, own in {
        "quantized": {"kv_cache_bits": 8},
        "disk": {"disk_cache_dir": tmp_path / "kv"},
        "remote": {"remote_cache": valkey.emptied().url},
        "streamed": {"weight_budget": least_budget(serve, None), "max_step_tokens": 64},
        "paged": {"kv_budget": 170_000},
        "draft": {"draft_model": path},
        "idle": {"heal": True, "audit_rate": 1.0},
        "tight": {"max_cache_bytes": 700 * 384 * (1 + ("draft" in chosen))},
    }.items():
        options |= own if feature in chosen else {}
    adapter, plain = "a" if "adapter" in chosen else None, serve(speculation="off")
    asked = {"model": adapter, "cache_salt": "s" if "salt" in chosen else None}
    asked |= {"max_tokens": 12, "temperature": 0, "ignore_eos": True, "logprobs": 0}

    def ask(url, prompts, **more):
        answer = post(url, prompt=prompts, **asked | more).json()
        assert "usage" in answer, answer
        reuse = answer["usage"]["prompt_tokens_details"]
        for prompt, choice in zip(prompts, answer["choices"], strict=True):
            expected = plain.generate(
                prompt, 12, "baseline", ignore_eos=True, logprobs=0, adapter=adapter
            )
            given = choice["logprobs"]["token_logprobs"]
            if reuse["exact"]:
                assert given == [each.logprob for each in expected.logprobs]
            else:
                assert given[0] == pytest.approx(expected.logprobs[0].logprob, abs=1.5)
        return reuse

    document = text(0, 260)
    with serve(**options) as engine, hosted(engine) as url:
        assert ask(url, [document])["exact"]
        assert ask(url, [document + text(n, 5) for n in (1, 2)])["cached_tokens"] >= 520
        assert ask(url, [text(3, 7) + document + text(4, 20)])["moved_tokens"] > 150
        until(lambda: not engine.cache_stats()["idle_backlog"])
        ask(url, [text(n, 240) for n in (5, 6)])
        assert_no_leak(engine)
    with serve(**options) as engine, hosted(engine) as url:
        reuse, lasts = ask(url, [document + text(7, 5)]), bool({"disk", "remote"} & set(chosen))
        assert (reuse["cached_tokens"], reuse["exact"]) == (
            260 * lasts,
            not (lasts and "quantized" in chosen),
        )
        assert ask(url, [document], cache_salt="other")["cached_tokens"] == 0
