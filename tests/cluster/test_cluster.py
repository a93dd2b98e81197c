"""A real Ray on loopback, which `kvboost serve --replicas` starts with usage reporting off."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from types import SimpleNamespace as Namespace

import grpc
import openai
import psutil
import pytest
import requests
from ray.exceptions import ActorDiedError, ActorUnavailableError
from ray.serve.exceptions import DeploymentUnavailableError
from ray.serve.request_router import RequestRouter

from kvboost import OptionError
from kvboost.cluster import application
from kvboost.cluster.gateway import Gateway
from kvboost.cluster.router import TextRouter
from kvboost.server.settings import Settings
from tests.models import text
from tests.server.hosts import HELLO, launched, post, sent, served, streamed, until
from tests.servers import Valkey

ADMIN = {"Authorization": "Bearer root"}


@pytest.fixture(scope="module")
def cluster(folder, tmp_path_factory):
    with Valkey() as valkey, pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "*")
        flags = "--replicas=2", "--api-key=a", "--admin-key=root", f"--remote-cache={valkey.url}"
        log = tmp_path_factory.mktemp("cluster") / "log"
        with launched(folder, log, *flags, "--max-cache-bytes=20MB", "--speculation=off") as (
            process,
            url,
        ):
            yield psutil.Process(process.pid), url
            family = psutil.Process(process.pid).children(recursive=True)
            process.terminate()
            assert process.wait(120) == 0
            assert not psutil.wait_procs(family, 30)[1]


def stats(url):
    return requests.get(url + "/v1/stats", headers=ADMIN, timeout=120).json()


def cached(url, prompt):
    usage = post(url, key="a", prompt=prompt, max_tokens=1).json()["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"]


def test_routes_and_keys_work_as_on_a_single_server(cluster):
    url = cluster[1]
    client = openai.OpenAI(base_url=url + "/v1", api_key="a")
    asked = {"model": "any", "messages": HELLO, "max_tokens": 9, "temperature": 0}
    pieces = [
        x.choices[0].delta.content or ""
        for x in client.chat.completions.create(**asked, stream=True)
    ]
    assert "".join(pieces) == client.chat.completions.create(**asked).choices[0].message.content
    assert post(url, prompt="Hi").status_code == 401
    assert post(url, key="a", prompt=[]).status_code == 400
    assert requests.delete(url + "/v1/cache", headers={"x-api-key": "a"}).status_code == 403
    assert [requests.get(url + path).status_code for path in ("/", "/health")] == [200, 200]
    metrics = requests.get(url + "/metrics", headers=ADMIN).text
    assert ('replica="0"' in metrics, 'replica="1"' in metrics) == (True, True)


def test_a_stored_response_is_found_whichever_replica_made_it(cluster):
    responses = openai.OpenAI(base_url=cluster[1] + "/v1", api_key="a").responses
    asked = {"model": "any", "input": "Go on.", "max_output_tokens": 2}
    first = responses.create(**asked)
    for salt in map(str, range(6)):  # with nothing cached, the replicas take turns
        later = responses.create(
            **asked, previous_response_id=first.id, extra_body={"cache_salt": salt}
        )
        assert later.usage.input_tokens > 2 * first.usage.input_tokens
        assert responses.retrieve(later.id) == later
    responses.delete(first.id)
    with pytest.raises(openai.NotFoundError):
        responses.create(**asked, previous_response_id=first.id)


def test_a_port_of_rays_is_on_loopback_or_needs_the_token(cluster):
    family = [cluster[0], *cluster[0].children(recursive=True)]
    listening = [x.laddr for each in family for x in each.net_connections() if x.status == "LISTEN"]
    assert len(listening) > 5
    for port in [each.port for each in listening if "127.0.0.1" not in each.ip]:
        with (
            grpc.insecure_channel(f"127.0.0.1:{port}") as channel,
            pytest.raises(grpc.RpcError) as refusal,
        ):
            channel.unary_unary("/ray.serve.ASGIService/HandleRequest")(b"", timeout=30)
        assert refusal.value.code() is grpc.StatusCode.UNAUTHENTICATED


def test_text_goes_back_to_the_replica_that_has_it_and_clearing_reaches_all(cluster):
    url, before = cluster[1], stats(cluster[1])["tiers"]["remote"]["loaded_tokens"]
    for number in (0, 1):
        cached(url, text(number, 900))
    for number in (1, 1, 0, 0):
        assert cached(url, text(9, 3 + number) + text(number, 900)) > 700
    found = stats(url)
    assert found["tiers"]["remote"]["loaded_tokens"] == before
    assert all(each["moved_tokens"] for each in found["replicas"])
    cleared = requests.delete(url + "/v1/cache", headers=ADMIN).json()
    assert [each["hot_chunks"] for each in cleared["replicas"]] == [0, 0]


def test_a_document_prefilled_by_one_replica_is_a_hit_on_the_other(cluster):
    url = cluster[1]
    assert cached(url, text(3, 900)) == 0
    until(lambda: not stats(url)["pending_writes"])
    before = [each["cache_hits"] for each in stats(url)["replicas"]]
    assert {cached(url, text(3, 900)) for _ in range(24)} == {899}  # more than one should take
    assert all(x["cache_hits"] > n for x, n in zip(stats(url)["replicas"], before, strict=True))


def test_shared_text_reaches_every_replica_and_a_keys_own_text_reaches_no_other_key(cluster):
    url = cluster[1]
    warmed = post(url, "/v1/warm", "root", prompt=text(5, 200), shared=True)
    assert len(warmed.json()["replicas"]) == 2
    assert warmed.headers["x-request-id"] == warmed.headers["request-id"]
    post(url, key="root", prompt=text(5, 200) + text(6, 100), max_tokens=1)
    until(lambda: not stats(url)["pending_writes"])
    for salt in map(str, range(4)):
        told = post(url, "/v1/explain", "a", prompt=text(5, 200) + text(6, 100), cache_salt=salt)
        assert (told.json()["cached_tokens"], told.json()["reason"]) == (200, "never_seen")


def test_every_replica_moves_shared_passages_for_every_key(cluster):
    url, passages = cluster[1], [text(n, 150) for n in (30, 31)]
    for passage in passages:
        assert post(url, "/v1/warm", "root", prompt=passage, shared=True, passage=True).ok
    before = [each["moved_tokens"] for each in stats(url)["replicas"]]
    prompt, replies = text(32, 9) + passages[1] + passages[0] + text(33, 20), set()
    for key, salt in product(("a", "root"), "wxyz"):  # new namespaces take turns on the replicas
        answer = post(url, key=key, prompt=prompt, cache_salt=salt, temperature=0).json()
        reuse = answer["usage"]["prompt_tokens_details"]
        assert (reuse["exact"], reuse["moved_tokens"] > 200) == (False, True)
        replies.add(answer["choices"][0]["text"])
    assert len(replies) == 1
    assert all(x["moved_tokens"] > n for x, n in zip(stats(url)["replicas"], before, strict=True))


def test_a_broadcast_does_not_lower_the_routers_counts_and_a_retry_backs_off(monkeypatch):
    monkeypatch.setattr(RequestRouter, "__init__", lambda _: None)
    monkeypatch.setattr(TextRouter, "curr_replicas", {})
    router, replicas = TextRouter(), [Namespace(replica_id=name) for name in "xy"]
    request = Namespace(args=[Namespace(marks=[])], routing_context=Namespace())
    request.metadata = Namespace(internal_request_id="1")
    router.on_request_routed(request, "x", None)
    router.on_request_completed("x", "a scrape")
    ranked = asyncio.run(router.choose_replicas(replicas, request))
    assert ([x.replica_id for (x,) in ranked], request.routing_context.should_backoff) == (
        ["y", "x"],
        True,
    )


def test_a_deployment_that_is_unavailable_is_a_503():
    def unavailable(*_, **__):
        raise DeploymentUnavailableError("Replica")

    gateway = Gateway(Namespace(options=unavailable), Settings("m"))
    with served(gateway._app) as url:
        assert post(url, prompt="a").status_code == 503


@pytest.mark.parametrize(
    ("results", "status"), [("ok dead", 200), ("dead dead", 503), ("ok unreachable", 503)]
)
def test_a_broadcast_leaves_out_a_dead_replica_but_not_an_unreachable_one(results, status):
    start = {"status": 200, "headers": [(b"content-type", b"application/json")]}
    errors = {"dead": ActorDiedError(), "unreachable": ActorUnavailableError("no route", None)}

    async def call(result):
        if result in errors:
            raise errors[result]
        return start, b'{"hot_chunks": 3}'

    def results_async(return_exceptions=False):
        return asyncio.gather(*map(call, results.split()), return_exceptions=return_exceptions)

    replicas = Namespace(broadcast=lambda *_: Namespace(results_async=results_async))
    with served(Gateway(replicas, Settings("m"))._app) as url:
        response = requests.get(url + "/v1/stats")
    assert response.status_code == status
    assert status != 200 or response.json()["replicas"] == [{"hot_chunks": 3}]


def test_a_client_disconnect_aborts_its_request(cluster):
    url, before = cluster[1], stats(cluster[1])["cached_slots"]
    with sent(url, key="a", prompt="Go on", max_tokens=4000, n=8, ignore_eos=True):
        until(lambda: stats(url)["running_requests"])
    until(lambda: not stats(url)["running_requests"])
    assert stats(url)["cached_slots"] - before < 8 * 3000


def test_a_killed_replica_fails_only_its_own_requests_and_comes_back_warm(cluster):
    process, url = cluster
    cached(url, text(4, 900))
    until(lambda: not stats(url)["pending_writes"])
    with ThreadPoolExecutor(4) as pool:
        asked = {"key": "a", "max_tokens": 2500, "ignore_eos": True, "stream": True}
        futures = [pool.submit(post, url, prompt=text(n, 40), **asked) for n in range(10, 14)]
        until(lambda: stats(url)["running_requests"] == 4)
        loads = [each["running_requests"] for each in stats(url)["replicas"]]
        next(
            x for x in process.children(recursive=True) if ":Replica" in " ".join(x.cmdline())
        ).kill()
        assert [cached(url, text(n, 20)) for n in range(20, 26)] == [0] * 6
        ends = [streamed(each.result())[-1] for each in futures]
    assert loads == [2, 2]
    assert sorted("error" in each for each in ends) == [False, False, True, True]

    until(lambda: len(stats(url).get("replicas", ())) == 2)
    assert {cached(url, text(4, 900)) for _ in range(24)} == {899}
    fresh = min(stats(url)["replicas"], key=lambda each: each["cache_misses"])
    assert (fresh["cache_misses"], fresh["cache_hits"] > 0) == (0, True)


def test_an_application_is_made_from_the_text_that_serve_run_gives():
    given = {"model": "m", "replicas": "2", "max_replicas": "5", "api_keys": "a b", "heal": "True"}
    replica, settings = application(given | {"max_cache_bytes": "1GiB"})._bound_deployment.init_args
    deployment = replica._bound_deployment
    scaling, options = deployment._deployment_config.autoscaling_config, deployment.init_args[1]
    assert (scaling.min_replicas, scaling.max_replicas, settings.api_keys) == (2, 5, ("a", "b"))
    assert (options["heal"], options["max_cache_bytes"]) == (True, 1 << 30)
    for keys, expected in (("12e3456", ("12e3456",)), ('["a", "b"]', ("a", "b"))):
        _, settings = application(given | {"api_keys": keys})._bound_deployment.init_args
        assert settings.api_keys == expected
    for wrong, reason in (({}, "give --api-key"), (given | {"replica": "2"}, "unknown option")):
        with pytest.raises(OptionError, match=reason):
            application(wrong)
