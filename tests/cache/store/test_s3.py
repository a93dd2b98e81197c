import asyncio

import pytest
from starlette.responses import Response

from kvboost.cache.store.maintenance import scan_tiers
from kvboost.cache.store.s3 import ENDPOINT_VARIABLES, S3Tier
from kvboost.options import Options
from tests.models import text
from tests.server.hosts import served


def test_old_objects_are_ignored_and_then_swept(serve, s3, skip_ahead):
    with serve(remote_cache=s3.emptied().url, remote_ttl=500) as first:
        first.warm(text(0, 300))
    skip_ahead(501)
    with serve(remote_cache=s3.url, remote_ttl=500) as second:
        assert second.generate(text(0, 50), 1).cached_tokens == 0
    assert s3.records() == 1


def test_s3_is_read_from_a_thread_that_runs_an_event_loop(serve, s3):
    with serve(remote_cache=s3.emptied().url) as first:
        first.warm(text(0, 100))

    async def scan():
        return [tier.chunks for tier in scan_tiers(Options(remote_cache=s3.url))]

    assert asyncio.run(scan()) == [1]


def scripted(*statuses):
    """Serve an endpoint that answers with each of the statuses in turn, and then with the last."""
    left = list(statuses)

    async def app(scope, receive, send):
        await Response(b"", left.pop(0) if left[1:] else left[0])(scope, receive, send)

    return served(app)


@pytest.mark.parametrize("variable", ENDPOINT_VARIABLES)
def test_the_endpoint_is_the_urls_or_else_the_environments(s3, monkeypatch, variable):
    def scan(url):
        return [tier.chunks for tier in scan_tiers(Options(remote_cache=url))]

    # So that no client, whichever variables it reads, goes to its default endpoint.
    monkeypatch.setenv("AWS_ENDPOINT", s3.emptied().endpoint)
    monkeypatch.setenv(variable, s3.endpoint)
    assert scan("s3://bucket") == [0]
    with scripted(403) as refusing:
        monkeypatch.setenv(variable, refusing)
        assert scan(s3.url) == [0]


def test_a_passing_server_error_is_retried():
    with scripted(503, 500, 404) as endpoint:
        assert S3Tier(f"s3://bucket?endpoint={endpoint}", bytes(16), 60).get(["a"]) == [None]
