"""The connector in a real `vllm serve`, through the OpenAI SDK. `make test-vllm` runs this."""

import json
import math
import random
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from statistics import fmean

import openai
import pytest
import torch

from kvboost import KVBoost
from kvboost.bench import prose
from kvboost.bench.speed.workloads import ask
from tests.adapters import save_adapter
from tests.integrations.vllm.server import ENVIRONMENT, Vllm, environment_with, with_connector
from tests.models import REAL, real_model, real_tokenizer, stock_logits, text, tiny_model
from tests.server.hosts import until

TOKEN_BYTES, TOP = 46_080, 20
FLAGS = (
    *("--enforce-eager", "--max-model-len", 2048, "--block-size", 32),
    *("--max-num-batched-tokens", 256),  # so that prefills are chunked
)
ROOMY = "--kv-cache-memory-bytes", 8192 * TOKEN_BYTES
# Equality is tested in float32, where rounding hides nothing. bfloat16 takes the C kernels.
FLOAT32, BFLOAT16 = (("--dtype", name) for name in ("float32", "bfloat16"))
ROUNDING = 0.002  # of log-probabilities


@cache
def passages():
    return prose.passages(real_tokenizer(), 24)


def prompt_of(*numbers, question="Which statements does it describe?"):
    return real_tokenizer().encode(ask([passages()[n] for n in numbers], question))


def report_of(completion):
    return completion.model_extra["kv_transfer_params"]["kvboost"]


def distributions(completion):
    """Return the reply's tokens, and the log-probabilities of the likeliest tokens before each."""
    logprobs = completion.choices[0].logprobs
    ids = [int(token.removeprefix("token_id:")) for token in logprobs.tokens]
    tops = [
        {int(k.removeprefix("token_id:")): x for k, x in top.items()}
        for top in logprobs.top_logprobs
    ]
    return ids, tops


def first_error(completion, expected):
    ours, theirs = (distributions(x)[1][0] for x in (completion, expected))
    return fmean(
        abs(ours.get(token, -99) - theirs[token]) for token in sorted(theirs, key=theirs.get)[-5:]
    )


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    for seed in range(2):
        save_adapter(
            real_model(),
            root / f"a{seed}",
            seed,
            r=8,
            lora_alpha=1,
            target_modules=["q_proj", "v_proj"],
        )
    return "--enable-lora", "--lora-modules", *(f"a{seed}={root}/a{seed}" for seed in range(2))


@pytest.fixture(scope="module")
def plain(adapters):
    with Vllm(REAL, *FLAGS, *FLOAT32, *ROOMY, *adapters, "--no-enable-prefix-caching") as server:
        yield server


@pytest.fixture(scope="module")
def server(adapters):
    # In a mixed batch, vLLM's CPU back end gives the base model the last slot, so it stays empty.
    flags = *FLAGS, *FLOAT32, *ROOMY, *adapters, "--max-loras", 3
    with Vllm(REAL, *flags, *with_connector(max_cache_bytes="1GB")) as server:
        yield server
        assert "Traceback" not in server.log


def test_an_exact_hit_has_the_logprobs_of_plain_vllm(server, plain):
    cold = server.complete(prompt_of(0, 1, 2, question="What is this?"), salt="exact")
    hit = server.complete(prompt := prompt_of(0, 1, 2), salt="exact", logprobs=TOP)
    assert (report_of(cold)["exact_tokens"], report_of(hit)["exact"]) == (0, True)
    assert report_of(hit)["exact_tokens"] > len(prompt) - 12
    assert first_error(hit, plain.complete(prompt, logprobs=TOP)) < ROUNDING


def test_moved_text_is_reported_and_never_passes_for_exact(server, plain):
    complete, prompt = partial(server.complete, salt="moved", logprobs=TOP), prompt_of(2, 0, 1)
    complete(prompt_of(0, 1, 2))
    before = server.metric("kvboost_prompt_tokens_total", 'kind="moved"')
    moved, again, exact = complete(prompt), complete(prompt), complete(prompt, mode="prefix_cache")
    assert [report_of(x)["exact"] for x in (moved, again, exact)] == [False, False, True]
    assert report_of(moved)["moved_tokens"] > 0.6 * len(prompt)
    expected = plain.complete(prompt, logprobs=TOP)
    assert first_error(exact, expected) < ROUNDING < first_error(moved, expected)
    counted = server.metric("kvboost_prompt_tokens_total", 'kind="moved"') - before
    assert counted == sum(report_of(x)["moved_tokens"] for x in (moved, again))


def test_choices_and_streams_that_used_moved_text_are_logged_and_beams_use_none(server):
    def logged(number, **fields):
        before, prompt = server.log.count("used approximate KV"), [number, *prompt_of(11)]
        answer = server.client.completions.create(model=REAL, prompt=prompt, max_tokens=2, **fields)
        assert [*answer]
        until(lambda: not server.metric("num_requests_running"))
        return server.log.count("used approximate KV") - before

    server.complete(prompt_of(11))
    assert logged(100, n=2) == 2
    assert logged(101, stream=True) == 1
    assert logged(102, n=2, extra_body={"use_beam_search": True}) == 0


def test_salts_and_adapters_share_nothing(server, plain):
    prompt = [7, *prompt_of(3)]  # which begins like no other test's
    for settings in {}, {"salt": "other"}, {"model": "a0"}, {"model": "a1"}:
        cold, hit = (server.complete(prompt, logprobs=TOP, **settings) for _ in range(2))
        assert [report_of(x)["exact_tokens"] for x in (cold, hit)] == [0, len(prompt) - 1]
        assert first_error(hit, plain.complete(prompt, logprobs=TOP, **settings)) < ROUNDING
    assert first_error(hit, plain.complete(prompt, logprobs=TOP)) > ROUNDING


def test_a_repair_does_not_use_the_adapter_of_a_request_that_is_decoding(server):
    def moved(salt):
        return server.complete(prompt_of(5, 4), salt=salt, logprobs=TOP)

    for salt in "alone", "beside":  # now, since nothing is cached beside a LoRA request on a CPU
        server.complete(prompt_of(4, 5), salt=salt)
    alone = moved("alone")
    with server.complete(prompt_of(6), 1500, model="a0", stream=True) as stream:
        next(stream)
        beside = moved("beside")
    assert report_of(beside)["moved_tokens"]
    assert first_error(beside, alone) < ROUNDING


@pytest.fixture(scope="module")
def faulty(adapters):
    """A server whose last adapter slot is in use, and whose loads fail under one salt."""
    module = {"kv_connector_module_path": "tests.integrations.vllm.failing"}
    flags = *FLAGS, *FLOAT32, *ROOMY, *adapters, "--max-loras", 1
    with Vllm(REAL, *flags, *with_connector(module, max_cache_bytes="200MB")) as server:
        yield server


def test_kv_that_vllm_computed_with_another_requests_adapter_is_not_cached(faulty, plain):
    expected = plain.complete(prompt := prompt_of(8), logprobs=TOP)
    with faulty.complete(prompt_of(6), 1500, model="a0", stream=True) as stream:
        next(stream)
        beside = faulty.complete(prompt, logprobs=TOP)
    assert first_error(beside, expected) > ROUNDING, "vLLM is fixed, so the guard can go"
    until(lambda: not faulty.metric("num_requests_running"))
    assert first_error(faulty.complete(prompt, logprobs=TOP), expected) < ROUNDING


def test_a_failed_load_costs_a_recomputation(faulty, plain):
    prompt = prompt_of(9, 10)
    _, failed = (faulty.complete(prompt, salt="failing", logprobs=TOP) for _ in range(2))
    assert (report_of(failed)["exact"], report_of(failed)["new_tokens"]) == (True, len(prompt))
    assert first_error(failed, plain.complete(prompt, logprobs=TOP)) < ROUNDING
    assert faulty.metric("kvboost_failures_total") == 1
    assert faulty.metric("kv_cache_usage_perc") == 0


def test_prompt_logprobs_are_computed_in_full(server):
    server.complete(prompt := prompt_of(7))
    echoed = server.complete(prompt, echo=True, logprobs=0)
    assert (
        report_of(echoed)["new_tokens"] == len(echoed.choices[0].logprobs.tokens) - 1 == len(prompt)
    )


def reply_divergence(complete, prompt, length=24):
    """Return the mean KL of moved text from a full prefill, along that prefill's reply.

    Where the reply turns another way, it is asked again from the reference's token. That prompt
    continues the same approximate KV.
    """
    reply, expected = complete(prompt, length, "baseline")
    actual = []
    while len(actual) < length:
        tokens, tops = complete(
            prompt + reply[: len(actual)], length - len(actual), "chunk_kv_reuse"
        )
        for token, top in zip(tokens, tops, strict=True):
            actual.append(top)
            if token != reply[len(actual) - 1]:
                break

    def divergence(p, q):
        p, q = ([math.exp(x[token]) for token in sorted(p.keys() & q.keys())] for x in (p, q))
        p, q = ([*x, max(1 - sum(x), 1e-9)] for x in (p, q))
        return sum(a * math.log(a / b) for a, b in zip(p, q, strict=True))

    return fmean(map(divergence, expected, actual))


@pytest.fixture
def server_in_bfloat16():
    with Vllm(REAL, *FLAGS, *BFLOAT16, *ROOMY, *with_connector(max_cache_bytes="1GB")) as server:
        yield server


def test_moved_text_loses_no_more_than_in_the_engine(server_in_bfloat16):
    server = server_in_bfloat16
    engine = KVBoost.from_pretrained(REAL, max_cache_bytes="1GB")

    def in_vllm(salt, prompt, length, mode):
        return distributions(server.complete(prompt, length, mode=mode, salt=salt, logprobs=TOP))

    def in_engine(salt, prompt, length, mode):
        result = engine.generate(
            prompt, length, mode, cache_salt=salt, logprobs=TOP, ignore_eos=True
        )
        return result.token_ids, [dict(x.top) for x in result.logprobs]

    def loss(complete, first):
        complete = partial(complete, f"kl {first}")
        complete(prompt_of(first, first + 1, first + 2), 1, "prefix_cache")
        return reply_divergence(complete, prompt_of(first + 2, first + 1, first))

    ours, engines = (fmean(loss(x, n) for n in range(0, 24, 3)) for x in (in_vllm, in_engine))
    print(f"\nreply KL: {ours:.4f} in vLLM, {engines:.4f} in the engine")
    assert 0 < ours <= 1.5 * engines


def test_a_restart_hits_from_disk_and_another_instance_from_valkey(plain, valkey, tmp_path):
    def started(**options):
        return Vllm(
            REAL, *FLAGS, *FLOAT32, *ROOMY, *with_connector(max_cache_bytes="200MB", **options)
        )

    prompt, moved, url = prompt_of(0, 1, 2), prompt_of(2, 1, 0), valkey.emptied().url
    with started(disk_cache_dir=str(tmp_path), remote_cache=url) as first:
        first.complete(prompt)
        until(lambda: valkey.records() == len(list(tmp_path.rglob("*.kv"))) == 5)
    expected = plain.complete(prompt, logprobs=TOP)
    for tier in {"disk_cache_dir": str(tmp_path)}, {"remote_cache": url}:
        with started(recompute_ratio=1, **tier) as other:
            hit, repaired = (other.complete(x, logprobs=TOP) for x in (prompt, moved))
        assert report_of(hit)["exact_tokens"] == len(prompt) - 1
        assert first_error(hit, expected) < ROUNDING
        assert report_of(repaired)["exact"]
        assert report_of(repaired)["repaired_tokens"] > 0.9 * len(moved)
        assert first_error(repaired, plain.complete(moved, logprobs=TOP)) < ROUNDING


def test_300_mixed_requests_with_aborts_and_preemption():
    slots, pieces = 900, [real_tokenizer().encode(x)[:90] for x in passages()[:4]]
    small = "--max-model-len", 1000, "--kv-cache-memory-bytes", 1100 * TOKEN_BYTES

    @cache
    def expected_logprobs(prompt, reply):
        logits = stock_logits(real_model(), [*prompt, *reply[:-1]], len(reply))
        return logits.log_softmax(-1)[range(len(reply)), reply]

    def send(number):
        chance = random.Random(number)
        prompt = [token for piece in chance.sample(pieces, chance.randint(1, 3)) for token in piece]
        settings = {
            "mode": chance.choice(["prefix_cache", None, None]),
            "salt": chance.choice("ab"),
        }
        if number % 10 == 0:  # leaves while it waits, is repaired or is prefilled
            with pytest.raises(openai.APITimeoutError):
                server.complete(prompt, 500, timeout=chance.uniform(0.05, 1), **settings)
        elif number % 10 == 1:
            with server.complete(prompt, 500, stream=True, **settings) as stream:
                next(stream)
        else:
            return (
                prompt,
                settings,
                server.complete(prompt, chance.choice([2, 12, 24]), logprobs=0, **settings),
            )
        return None

    connector = with_connector(max_cache_bytes=slots * TOKEN_BYTES)
    with (
        Vllm(REAL, *FLAGS, *FLOAT32, *small, *connector) as server,
        ThreadPoolExecutor(8) as clients,
    ):
        answers = [*filter(None, clients.map(send, range(300)))]
        time.sleep(2)  # for the last aborts
        load = "num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"
        assert [server.metric(name) for name in load] == [0, 0, 0]
        assert server.metric("num_preemptions_total") > 0
        # Only a pool with no leaked slot can hold this prompt.
        whole = random.Random(0).choices(range(100, 1000), k=slots)
        assert [report_of(server.complete(whole))["exact_tokens"] for _ in range(2)] == [
            0,
            slots - 1,
        ]
        assert server.metric("kvboost_failures_total") == 0
        assert "Traceback" not in server.log
        print(f"\n{server.metric('num_preemptions_total'):.0f} preemptions")

    errors = []
    for prompt, settings, completion in answers:
        if report_of(completion)["exact"]:
            expected = expected_logprobs(tuple(prompt), tuple(distributions(completion)[0]))
            actual = torch.tensor(completion.choices[0].logprobs.token_logprobs)
            errors.append(float((actual - expected).abs().mean()))
        else:
            assert settings["mode"] is None
    print(f"{len(errors)} of {len(answers)} were exact, with errors up to {max(errors):.3f}")
    assert 80 < len(errors) < len(answers) == 240
    assert max(errors) < ROUNDING


def test_a_compiled_qwen3_gives_what_the_stock_model_does(tmp_path, tokenizer):
    model = tiny_model("qwen3", head_dim=32)
    model.save_pretrained(tmp_path), tokenizer.save_pretrained(tmp_path)
    flags = *FLOAT32, *ROOMY, *with_connector(max_cache_bytes="50MB", recompute_ratio=1)
    with Vllm(str(tmp_path), *flags) as server:
        server.complete(document := text(0, 300))
        for prompt, kind in (document + text(1, 5), "exact"), (text(2, 9) + document, "repaired"):
            completion = server.complete(prompt, logprobs=TOP)
            assert report_of(completion)[f"{kind}_tokens"] > 280
            tokens, actual = zip(*distributions(completion)[1][0].items(), strict=True)
            expected = stock_logits(model, prompt)[0].log_softmax(-1)[[*tokens]]
            torch.testing.assert_close(torch.tensor(actual), expected, atol=ROUNDING, rtol=0)


def test_settings_that_cannot_be_served_are_refused_with_what_to_change():
    on, ngram = with_connector(), '{"method": "ngram", "num_speculative_tokens": 2}'
    advice = {
        on[1:]: "add --no-enable-prefix-caching",
        with_connector({"kv_load_failure_policy": "fail"}): '"kv_load_failure_policy": "recompute"',
        with_connector({"kv_role": "kv_producer"}): '"kv_role": "kv_both"',
        with_connector(heal=True): "no option 'heal'",
        (*on, "--kv-cache-dtype", "fp8"): "--kv-cache-dtype auto",
        (*on, "--tensor-parallel-size", "3"): "it runs on one device",
        (*on, "--pipeline-parallel-size", "2"): "it runs on one device",
        (*on, "--speculative-config", ngram): "leave out --speculative-config",
        (*on, "--weight-transfer-config", '{"backend": "nccl"}'): "would outlive weights",
        (*on, "-cc.cudagraph_mode=FULL"): "use piecewise CUDA graphs",
        (*on, "--skip-tokenizer-init"): "leave out --skip-tokenizer-init",
        (*on, "--runner", "pooling"): "not a decoder of text alone",
    }
    printed = subprocess.run(
        [ENVIRONMENT / "bin" / "python", "-m", "tests.integrations.vllm.refusals"],
        input=json.dumps([["--model", REAL, *flags] for flags in (on, *advice)]),
        env=environment_with(),
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    ).stdout
    version, accepted, *refusals = json.loads(printed.splitlines()[-1])
    assert (accepted, version.endswith("but 0.33.0 is installed")) == ("", True)
    for refusal, expected in zip(refusals, advice.values(), strict=True):
        assert expected in refusal


@pytest.mark.parametrize(
    ("family", "changes", "advice"),
    [
        ("mistral", {"head_dim": 32}, "sliding windows; leave out --kv-transfer-config"),
        ("gpt2", {"hidden_size": 128}, 'no RoPE.*"mode": "prefix_cache"'),
    ],
)
def test_a_model_that_cannot_be_served_is_refused(tmp_path, tokenizer, family, changes, advice):
    tiny_model(family, **changes).save_pretrained(tmp_path), tokenizer.save_pretrained(tmp_path)
    flags = "--enforce-eager", *FLOAT32, *ROOMY, *with_connector(max_cache_bytes="50MB")
    with pytest.raises(RuntimeError, match=advice), Vllm(str(tmp_path), *flags):
        pass
