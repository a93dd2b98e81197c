"""Seeded faults, one a round, under running engines. FAULT_ROUNDS=200 gives the long run."""

import errno
import faulthandler
import multiprocessing
import os
import random
import time
from collections import Counter
from contextlib import contextmanager, nullcontext
from itertools import cycle
from unittest.mock import patch

import torch

from kvboost.cache.store import breaker
from kvboost.cache.store.record import DamagedRecordError, read_record
from tests.cache.store.endless_writer import write_for_ever
from tests.models import assert_no_leak, text

ROUNDS, QUOTA = int(os.environ.get("FAULT_ROUNDS", "27")), 400_000


class Faults:
    NAMES = "killed flipped cut deleted full read_only stalled restarted poisoned".split()  # noqa: SIM905

    def __init__(self, folder, server, rng):
        self.folder, self.server, self.rng = folder, server, rng
        self.stalled = server.stalled
        self._forks = multiprocessing.get_context("forkserver")
        self._forks.set_forkserver_preload([write_for_ever.__module__])

    def killed(self):
        """Two processes write the same chunks, and die at any point of it."""
        records = list(filter(None, map(self._whole, self._some_files())))
        heard, begun = self._forks.Pipe(duplex=False)
        before = self._damaged()
        writers = [
            self._forks.Process(target=write_for_ever, args=(self.folder, QUOTA, records, begun))
            for _ in range(2 * bool(records))
        ]
        for writer in writers:
            writer.start()
            heard.recv()
        for writer in writers:
            time.sleep(self.rng.random() / 100)
            writer.kill()
            writer.join()
        assert self._damaged() <= before
        return nullcontext()

    def flipped(self):
        for path in self._some_files():
            path.write_bytes(self._flip(path.read_bytes()))
        return nullcontext()

    def cut(self):
        for path in self._some_files():
            os.truncate(path, self.rng.randint(0, path.stat().st_size))
        return nullcontext()

    def deleted(self):
        for path in self._some_files():
            path.unlink()
        return nullcontext()

    def full(self):
        @contextmanager
        def half(descriptor, _):
            os.write(descriptor, b"KVBOOST")
            os.close(descriptor)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            yield

        return patch("os.fdopen", half)

    def read_only(self):
        def refuse(*_, **__):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))

        return patch.multiple("os", open=refuse, unlink=refuse, utime=refuse)

    def restarted(self):
        return self.server.down()

    def poisoned(self):
        client = self.server.client()
        for key in sorted(client.keys()):
            if not key.endswith(b":news") and self.rng.random() < 0.4:
                client.set(key, self._flip(client.get(key)))
        return nullcontext()

    def _some_files(self):
        return [path for path in sorted(self.folder.rglob("*.kv")) if self.rng.random() < 0.4]

    def _flip(self, data):
        data = bytearray(data or b"\0")
        data[self.rng.randrange(min(len(data), self.rng.choice([300, 10**9])))] ^= (
            1 << self.rng.randrange(8)
        )
        return bytes(data)

    def _damaged(self):
        return {path for path in self.folder.rglob("*.kv") if not self._whole(path)}

    def _whole(self, path):
        try:
            read_record(record := path.read_bytes())
        except DamagedRecordError:
            return None
        return record


def test_no_fault_gives_a_wrong_answer_a_crash_or_a_hang(serve, valkey, tmp_path, monkeypatch):
    monkeypatch.setattr(breaker, "MAX_BACKOFF", 0.05)
    rng, totals = random.Random(0), Counter()
    faults = Faults(tmp_path, valkey.emptied(), random.Random(1))
    tiers = {
        "disk_cache_dir": tmp_path,
        "max_disk_bytes": QUOTA,
        "remote_cache": f"{valkey.url}?socket_timeout=0.2",
    }
    engines = [serve(dtype=None, chunk_size=32, max_cache_bytes=384 * 250, **tiers) for _ in "ab"]
    for _, name in zip(range(ROUNDS), cycle(Faults.NAMES)):
        faulthandler.dump_traceback_later(300, exit=True)
        with getattr(faults, name)():
            for engine in rng.choices(engines, k=8):
                prompt = text(rng.randrange(8), rng.randrange(100, 200))
                result = engine.generate(prompt, 2, "prefix_cache")
                expected = engine.generate(prompt, 2, "baseline")
                assert torch.equal(result.first_token_logits, expected.first_token_logits)
                assert result.token_ids == expected.token_ids
            for engine in engines:
                engine.flush()
                assert_no_leak(engine)
        faulthandler.cancel_dump_traceback_later()
        assert sum(path.stat().st_size for path in tmp_path.rglob("*.kv")) <= QUOTA + len(
            Faults.NAMES
        )
    for engine in engines:
        for name, tier in engine.cache_stats()["tiers"].items():
            totals.update({(name, key): tier[key] for key in ("loaded_tokens", "lost", "failures")})
    assert min(totals.values()) > 0, totals
