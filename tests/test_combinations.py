"""Features in combination, each through the server, against a plain engine."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from itertools import combinations, cycle

import pytest
import torch

from kvboost import KVBoost, KVBoostError
from kvboost.api import client_of
from kvboost.model import ModelIdentity, load_recorded
from kvboost.model.layers.calibration import calibration_bytes
from kvboost.options import Options
from tests.adapters import save_adapter
from tests.awq_files import write_awq
from tests.chat.families import ARGUMENTS, REPLIES, TOOL, tokenizer_of
from tests.families import least_budget
from tests.gguf_files import quantize, write_gguf
from tests.gguf_layer_files import write_layered_gguf
from tests.model.loaders.test_gguf import WORDS
from tests.model.loaders.test_gguf_layers import model_of
from tests.models import assert_no_leak, text, tiny_model
from tests.scripted import script_replies
from tests.server.hosts import HELLO, hosted, post, until
from tests.tools import needs_transformers

FEATURES = (
    *("window", "hybrid", "awq", "kquant", "adapter", "calibration", "streamed", "paged"),
    *("quantized", "disk", "remote", "lookup", "draft", "idle", "salt", "shared", "tight"),
)
APART = (
    {"window", "hybrid"},  # a model is one or the other
    {"awq", "kquant"},
    {"hybrid", "calibration"},  # `kvboost calibrate` refuses to make one
    {"hybrid", "paged"},  # refused at load
)
KEYS = {"api_keys": ("a", "b"), "admin_keys": ("root",)}
TIGHT_SLOTS = 700


def covering(features, seed=0):
    """Seeded sets of features in which every two meet, unless they are `APART`."""
    chance, sets = random.Random(seed), []
    unmet = {pair for pair in combinations(features, 2) if {*pair} not in APART}
    while unmet:
        tries = ([x for x in features if chance.random() < 0.5] for _ in range(300))
        possible = (own for own in tries if not any(pair <= {*own} for pair in APART))
        sets.append(best := max(possible, key=lambda own: len(unmet & {*combinations(own, 2)})))
        unmet -= {*combinations(best, 2)}
    return sets


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Gives the path of a model in some format, and those of an adapter and a calibration."""

    @cache
    def save(family, weights=None):
        root = tmp_path_factory.mktemp("combination")
        if family == "hybrid":
            needs_transformers("5.27", "hybrids on the kernels")
            model, write = model_of("qwen35"), write_layered_gguf
        else:
            width = 256 if weights == "kquant" else 64  # K-quants need multiples of 256 inputs
            model = tiny_model(family, hidden_size=width, intermediate_size=max(width, 96))
            write = partial(write_gguf, kind="F32")
        if weights == "kquant":
            path = quantize(write(model, WORDS, root / "model.gguf"), "Q4_K_M")
        elif weights == "awq":
            write_awq(model, WORDS, path := root / "model")
        else:
            model.save_pretrained(path := root / "model"), WORDS.save_pretrained(path)
        save_adapter(model, root / "adapter", lora_alpha=1)
        save_calibration(path, root / "calibration")
        return path, root / "adapter", root / "calibration"

    return save


def save_calibration(model_path, path):
    model, tokenizer = load_recorded(str(model_path), Options())
    fingerprint, chance = ModelIdentity(model, Options()).weights, torch.Generator().manual_seed(0)
    layers = client_of(KVBoost(model, tokenizer)).runner.query_layers
    corrections = {
        name: [torch.randn(x, generator=chance) / 32 for x in ((4, inputs), (outputs, 4))]
        for name, (outputs, inputs) in layers.items()
    }
    path.write_bytes(calibration_bytes(corrections, fingerprint, 0.15))


class Deployment:
    """A model with some features, and a plain engine of that model as the oracle."""

    def __init__(self, chosen, saved, folder, valkey):
        family = "hybrid" if "hybrid" in chosen else "qwen2" if "window" in chosen else "llama"
        weights = next((x for x in chosen if x in ("awq", "kquant")), None)
        self.path, self.adapter_path, calibration = saved(family, weights)
        self.adapter = "a" if "adapter" in chosen else None
        self.salt = "s" if "salt" in chosen else None
        # With an adapter, a hybrid's gates run in PyTorch, whose rounding depends on the batch.
        self.is_batch_invariant = not (family == "hybrid" and self.adapter)
        self.plain = self.load(speculation="off")
        # The draft model's slots, and a hybrid's states, come out of the same budget.
        draft, token_bytes = self.path, self.plain.support.bytes_per_token
        if family == "hybrid":  # which cannot be a draft model
            draft, token_bytes = saved("llama")[0], 2 * token_bytes + 384 * ("draft" in chosen)
        elif "draft" in chosen:
            token_bytes *= 2
        self.options = {
            "speculation": "auto" if {"lookup", "draft"} & {*chosen} else "off",
            "max_cache_bytes": token_bytes * (TIGHT_SLOTS if "tight" in chosen else 8000),
        }
        for feature, options in {
            "hybrid": lambda: {"hybrid_moved_text": True},
            "calibration": lambda: {"calibration": calibration},
            "quantized": lambda: {"kv_cache_bits": 8},
            "disk": lambda: {"disk_cache_dir": folder / "kv"},
            "remote": lambda: {"remote_cache": valkey.emptied().url},
            "streamed": lambda: {
                "weight_budget": least_budget(self.load, None),
                "max_step_tokens": 64,
            },
            "paged": lambda: {"kv_budget": 440 * token_bytes},
            "draft": lambda: {"draft_model": draft},
            "idle": lambda: {"heal": True, "audit_rate": 1.0},
        }.items():
            self.options |= options() if feature in chosen else {}

    def load(self, _=None, **options):
        engine = KVBoost.from_pretrained(self.path, **options)
        engine.load_adapter("a", self.adapter_path)
        return engine

    def ask(self, url, prompts, key="a", max_tokens=12, **fields):
        """Return the reuse that is reported, after comparing each reply with a full prefill's."""
        asked = {"model": self.adapter, "cache_salt": self.salt, "max_tokens": max_tokens}
        asked |= {"temperature": 0, "ignore_eos": True, "logprobs": 0}
        answer = post(url, key=key, prompt=prompts, **asked | fields).json()
        assert "usage" in answer, answer
        reuse = answer["usage"]["prompt_tokens_details"]
        full = {"mode": "baseline", "ignore_eos": True, "logprobs": 0, "adapter": self.adapter}
        results = self.plain.generate_batch(prompts, max_tokens, **full)
        for choice, result in zip(answer["choices"], results, strict=True):
            given = choice["logprobs"]["token_logprobs"]
            expected = [each.logprob for each in result.logprobs]
            assert len(given) == max_tokens
            if reuse["exact"] and self.is_batch_invariant:
                assert given == expected
            else:
                assert given[0] == pytest.approx(expected[0], abs=0.02 if reuse["exact"] else 1.5)
        return reuse


def is_idle(engine):
    stats = engine.cache_stats()
    return not stats["idle_backlog"] and not stats["running_requests"]


@pytest.mark.filterwarnings("ignore:moved text has not been measured")
@pytest.mark.parametrize("chosen", covering(FEATURES), ids="+".join)
def test_features_work_together(chosen, saved, tmp_path, valkey, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    deployment, document = Deployment(chosen, saved, tmp_path, valkey), text(0, 260)
    is_shared, is_lossy, is_hybrid = (x in chosen for x in ("shared", "quantized", "hybrid"))
    with deployment.load(**deployment.options) as engine, hosted(engine, **KEYS) as url:
        ask = partial(deployment.ask, url)
        if is_shared:
            warm = {"model": deployment.adapter, "prompt": document, "shared": True}
            assert post(url, "/v1/warm", "root", **warm).ok
        assert ask([document])["exact"]
        assert ask([document + text(n, 5) for n in (1, 2)])["cached_tokens"] >= 2 * (
            260 - is_hybrid
        )
        moved = text(3, 7) + document + text(4, 20)
        assert ask([moved], "b" if is_shared else "a")["moved_tokens"] > 150
        until(lambda: is_idle(engine))
        if "idle" in chosen and "tight" not in chosen:
            healed = ask([moved + text(5, 3)], "b" if is_shared else "a")
            assert (healed["exact"], healed["cached_tokens"] >= len(moved) - 1) == (True, True)

        # One key's prompts all fit a tight pool at first, and their replies do not.
        crowd = partial(ask, [text(n, 30) for n in range(10, 16)], "a", 110)
        mixed = [partial(ask, [text(n, 9) + text(6, 150)], "b", 40) for n in (7, 8, 9)]
        with ThreadPoolExecutor(2) as clients:
            crowded, *_ = clients.map(lambda send: send(), [crowd, *mixed])
        assert crowded["exact"] or (is_lossy and "tight" in chosen)
        assert bool(engine.cache_stats()["pauses"]) == ("tight" in chosen)
        until(lambda: is_idle(engine))
        assert_no_leak(engine)

    with deployment.load(**deployment.options) as engine, hosted(engine, **KEYS) as url:
        ask, lasts = partial(deployment.ask, url), bool({"disk", "remote"} & {*chosen})
        own = ask([document + text(7, 5)])
        others = ask([document + text(7, 5)], "b"), ask([document + text(7, 5)], cache_salt="other")
    # A hybrid's hit ends at a stored snapshot, and those are 16 tokens apart or more.
    hit = range(256 if is_hybrid else 260, 261)
    assert own["cached_tokens"] in (hit if lasts else [0])
    assert own["exact"] != (lasts and is_lossy)
    for other in others:  # another key, and another salt
        assert other["cached_tokens"] in (hit if lasts and is_shared else [0])


def test_a_hybrid_refuses_offloaded_kv_at_load(saved):
    with pytest.raises(KVBoostError, match="kv_budget cannot serve"):
        KVBoost.from_pretrained(saved("hybrid")[0], kv_budget="1MB")


@pytest.mark.parametrize(
    ("family", "speculation"), [*zip(("qwen3_6", "qwen3", "gptoss"), cycle(("lookup", "off")))]
)
def test_a_hybrids_snapshots_follow_tool_calls_across_a_restart(
    serve, tmp_path, monkeypatch, family, speculation
):
    needs_transformers("5.27", "hybrids on the kernels")
    monkeypatch.setenv("no_proxy", "*")
    tokenizer = tokenizer_of(family)
    model = model_of("qwen35", vocab_size=len(tokenizer), max_position_embeddings=8192)
    script_replies(monkeypatch, tokenizer, lambda _: REPLIES[family])
    options = {"dtype": None, "disk_cache_dir": tmp_path, "speculation": speculation}
    messages, seen = [*HELLO], 0
    for _ in "restart", "again":
        with serve(model, tokenizer, **options) as engine, hosted(engine) as url:
            chat = partial(post, url, "/v1/chat/completions", tools=[TOOL], logprobs=True)
            for _ in range(2):
                answer = chat(messages=messages, temperature=0).json()
                full = chat(messages=messages, temperature=0, cache_mode="baseline").json()
                (choice,), usage = answer["choices"], answer["usage"]
                assert choice["logprobs"] == full["choices"][0]["logprobs"]
                assert usage["prompt_tokens_details"]["cached_tokens"] >= seen - 1
                (call,) = choice["message"]["tool_calls"]
                assert json.loads(call["function"]["arguments"]) == ARGUMENTS
                result = {"role": "tool", "tool_call_id": call["id"], "content": "Rain."}
                messages, seen = [*messages, choice["message"], result], usage["total_tokens"]
