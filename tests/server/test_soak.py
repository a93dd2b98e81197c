"""A real server under mixed requests, cancellations and tier faults.

`SOAK_REQUESTS=10000 pytest -s` gives the long run, and prints the resident memory as it goes.
"""

import os
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import psutil
import requests

from kvboost import KVBoost
from tests.cache.store.test_faults import Faults
from tests.models import text
from tests.server.hosts import post, sent, streamed, until

REQUESTS, CLIENTS = int(os.environ.get("SOAK_REQUESTS", "200")), 32
FAULTS = "none stalled flipped restarted deleted poisoned cut none none none".split()  # noqa: SIM905


def test_no_answer_is_wrong_and_no_slot_is_lost(launched, folder, tmp_path, valkey):
    rng = random.Random(0)
    prompts = [[t for n in rng.sample(range(8), 3) for t in text(n, 40)] for _ in range(40)]
    with KVBoost.from_pretrained(folder, max_cache_bytes="20MB") as oracle:
        expected = [oracle.generate(x, 6, "baseline", ignore_eos=True).output_text for x in prompts]

    def one(number):
        own = random.Random(number)
        key, which, roll = own.choice("abc"), own.randrange(len(prompts)), own.random()
        body = {"prompt": prompts[which], "max_tokens": 6, "temperature": 0, "ignore_eos": True}
        body |= {"cache_mode": own.choice([None, "prefix_cache"]), "priority": own.randrange(2)}
        if roll < 0.1:
            with sent(url, key=key, **body | {"max_tokens": 200, "n": 2, "stream": True}) as left:
                return own.random() < 0.5 and not left.recv(1)
        if roll < 0.25:
            path, key = own.choice([("/v1/warm", "admin"), ("/v1/explain", key)])
            novel = text(own.randrange(8), 40) if roll < 0.11 else text(100 + number, 70)
            assert post(url, path, key, prompt=novel, shared=roll < 0.11).ok
            return False
        if roll < 0.3:
            assert post(url, key=key, prompt=[]).status_code == 400
            return False
        if roll < 0.6:
            options = {"stream": True, "stream_options": {"include_usage": True}}
            *chunks, last = streamed(post(url, key=key, **body, **options))
        else:
            chunks = [last := post(url, key=key, **body).json()]
        exact = last["usage"]["prompt_tokens_details"]["exact"]
        assert last["usage"]["completion_tokens"] == 6
        assert not exact or "".join(x["choices"][0]["text"] for x in chunks) == expected[which]
        return exact

    def stats():
        return requests.get(f"{url}/v1/stats", headers={"x-api-key": "admin"}).json()

    flags = [f"--api-key={key}" for key in "abc"] + ["--admin-key=admin", "--chunk-size=32"]
    flags += [f"--max-cache-bytes={384 * 1500}", f"--disk-cache-dir={tmp_path / 'kv'}"]
    flags += ["--max-disk-bytes=2MB", f"--remote-cache={valkey.emptied().url}?socket_timeout=0.2"]
    faults, exact, size = Faults(tmp_path / "kv", valkey, rng), 0, REQUESTS // len(FAULTS)
    with launched(folder, log := tmp_path / "log", *flags) as (process, url):
        for done, name in enumerate(FAULTS):
            until(lambda: not stats()["pending_writes"] and not stats()["idle_backlog"])
            with getattr(faults, name, nullcontext)(), ThreadPoolExecutor(CLIENTS) as clients:
                exact += sum(clients.map(one, range(done * size, (done + 1) * size)))
            resident = psutil.Process(process.pid).memory_info().rss
            print(f"{(done + 1) * size:6} requests, fault {name}: {resident / 1e6:.0f} MB")
        until(lambda: (x := stats())["free_slots"] + x["cached_slots"] == x["total_slots"])
        last = stats()
    assert exact > REQUESTS // 4
    assert (last["running_requests"], last["waiting_requests"]) == (0, 0)
    assert min(last["evictions"], last["tiers"]["remote"]["failures"]) > 0
    assert " ERROR " not in log.read_text()
