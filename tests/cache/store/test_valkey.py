import shutil
import subprocess
import time

import pytest

from kvboost import StorageError
from kvboost.cache.store import breaker
from kvboost.cache.store.maintenance import scan_tiers
from kvboost.options import Options
from tests.models import text
from tests.server.hosts import until
from tests.servers import HOST, PASSWORD, Valkey, free_port
from tests.tools import needs


def test_a_wrong_password_is_a_warning_that_does_not_show_it(serve, valkey, caplog):
    engine = serve(remote_cache=valkey.url.replace(PASSWORD, "hunter2"))
    assert engine.generate(text(0, 50), 1).generated_tokens == 1
    assert "Authentication" in caplog.text
    assert "hunter2" not in caplog.text


def test_valkey_is_told_when_each_key_expires(serve, valkey):
    with serve(remote_cache=valkey.emptied().url, remote_ttl=500) as engine:
        engine.warm(text(0, 50))
        engine.warm(text(1, 50), ttl=100)
    client = valkey.client()
    assert sorted(round(client.ttl(key), -2) for key in client.scan_iter()) == [100, 500, 500]


def test_use_in_memory_keeps_a_record_in_valkey_and_a_lost_one_is_written_again(serve, valkey):
    engine, client = serve(remote_cache=valkey.emptied().url), valkey.client()

    def use():
        engine.generate(text(0, 513), 1)
        engine.flush()

    use()
    client.config_resetstat()
    use()
    assert client.info("commandstats")["cmdstat_touch"]["calls"] >= 5
    for pattern in "*[^s]", "*:news":
        client.delete(*client.scan_iter(pattern))
        use()
        use()
        assert serve(remote_cache=valkey.url).explain(text(0, 513)).cached_tokens == 512


def test_an_exact_prefix_is_found_in_valkey_before_its_change_feed_is_read(
    serve, valkey, monkeypatch
):
    with serve(remote_cache=valkey.emptied().url) as first:
        first.warm(text(0, 256))
    monkeypatch.setattr("kvboost.cache.store.valkey.ValkeyTier.changes", lambda _: iter(()))
    assert serve(remote_cache=valkey.url).explain(text(0, 257)).cached_tokens == 256


def test_a_redis_that_is_too_old_is_named(serve, valkey, monkeypatch, caplog):
    monkeypatch.setattr("valkey.Valkey.info", lambda *_: {"redis_version": "6.0.16"})
    serve(remote_cache=valkey.url)
    until(lambda: "Redis 6.0.16, but 6.2 or later" in caplog.text)


def test_a_full_server_gets_one_warning_that_quotes_no_record(serve, caplog, monkeypatch):
    clock, ahead = time.monotonic, []
    monkeypatch.setattr(time, "monotonic", lambda: clock() + sum(ahead))
    with Valkey() as server, serve(remote_cache=server.url) as engine:
        engine.warm(text(0, 50))
        engine.flush()
        server.client().config_set("maxmemory", 1)
        for seed in (1, 0, 2, 0, 3):  # the stored text is only marked as used, which succeeds
            engine.warm(text(seed, 50))
            engine.flush()
            ahead.append(breaker.MAX_BACKOFF)
        assert engine.cache_stats()["tiers"]["remote"]["failures"] == 3
    (warning,) = caplog.messages
    assert "maxmemory" in warning
    assert "KVBOOST" not in warning  # the record, which has the prompt's tokens


def test_a_record_that_expires_during_a_scan_is_not_damaged(serve, valkey, monkeypatch):
    with serve(remote_cache=valkey.emptied().url) as first:
        first.warm(text(0, 300))
    client = valkey.client()
    expiring, emptied, _ = keys = client.keys("*[^s]")
    client.delete(expiring)
    client.set(emptied, b"")
    monkeypatch.setattr("valkey.Valkey.scan_iter", lambda *_: iter(keys))
    (found,) = scan_tiers(Options(remote_cache=valkey.url))
    assert (found.chunks, found.damaged) == (1, [emptied.decode()[-32:]])


def test_a_certificate_must_name_the_host(tmp_path):
    needs("openssl", shutil.which("openssl"))
    key, certificate, port = tmp_path / "key", tmp_path / "certificate", free_port()
    command = "openssl req -x509 -nodes -newkey rsa:2048 -subj /CN=localhost".split()  # noqa: SIM905
    command += ["-addext", "subjectAltName=DNS:localhost", "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)

    def scan(host, query=f"ssl_ca_certs={certificate}"):
        url = f"valkeys://:{PASSWORD}@{host}:{port}?{query}"
        return [tier.chunks for tier in scan_tiers(Options(remote_cache=url))]

    files = "--tls-cert-file", certificate, "--tls-key-file", key
    with Valkey("--tls-port", str(port), "--tls-auth-clients", "no", *files):
        assert scan("localhost") == [0]
        with pytest.raises(StorageError, match="mismatch"):
            scan(HOST)
        assert scan(HOST, f"ssl_ca_certs={certificate}&ssl_check_hostname=false") == [0]
        assert scan(HOST, "ssl_cert_reqs=none") == [0]
