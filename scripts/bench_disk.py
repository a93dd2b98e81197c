"""Measures start-up, the first request and a write, with few and with many chunks on disk.

The model is tiny, so that the times are those of the tier and not of copying KV.
"""

import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np

from kvboost import KVBoost
from kvboost.cache.store.disk import DiskTier
from kvboost.cache.store.record import RecordHeader, read_record, write_record
from tests.models import byte_tokenizer, text, tiny_model

SIZES, ROUNDS, WRITES = (1000, 100_000), 5, 100
MODEL = tiny_model(num_hidden_layers=1, num_key_value_heads=1, head_dim=4)
DOCUMENT = text(0, 900)


def others(sample: Path, seed: int) -> Iterator[tuple[RecordHeader, bytes]]:
    """Yield records of the same model and namespace, with random tokens and keys."""
    header, kv = read_record(sample.read_bytes())
    rng = np.random.default_rng(seed)
    while True:
        tokens = rng.integers(256, size=len(header.tokens), dtype=np.int32)
        other = replace(header, parent=rng.bytes(16), key=rng.bytes(16), tokens=tokens)
        yield other, write_record(other, bytes(kv))


def engine_on(folder: Path) -> KVBoost:
    return KVBoost(MODEL, byte_tokenizer(), disk_cache_dir=folder, max_cache_bytes="10MB")


def fill(folder: Path, size: int) -> Path:
    """Write the files directly, as version 0.1.0 would have left them, and index them."""
    with engine_on(folder) as engine:
        engine.warm(DOCUMENT)
    sample = max(files := [*folder.rglob("*.kv")], key=lambda path: path.stat().st_size)
    for _, (header, record) in zip(range(size - len(files)), others(sample, 0), strict=False):
        sample.with_name(f"{header.name}.kv").write_bytes(record)
    start = time.perf_counter()
    engine_on(folder).close()
    seconds = time.perf_counter() - start
    each = sum(path.stat().st_size for path in folder.rglob("*.sqlite*")) // size
    print(f"{size:>7,} chunks: indexed once in {seconds:.1f} s, at {each:,} bytes each")
    return sample


def measure(folder: Path, sample: Path, seed: int) -> list[float]:
    """Return the milliseconds to start, to load moved and exact text, and to write a chunk."""
    times = [time.perf_counter()]
    with engine_on(folder) as engine:
        times.append(time.perf_counter())
        assert engine.explain([9, *DOCUMENT[:500]]).moved_tokens > 300
        times.append(time.perf_counter())
    with engine_on(folder) as engine:
        start = time.perf_counter()
        assert engine.explain([*DOCUMENT, 9]).cached_tokens == len(DOCUMENT)
        exact = time.perf_counter() - start
    records = [each for _, each in zip(range(WRITES), others(sample, seed), strict=False)]
    tier = DiskTier(folder, records[0][0].fingerprint, None)
    start = time.perf_counter()
    names = [tier.put(*each).address for each in records]
    write = (time.perf_counter() - start) / WRITES
    tier.delete(names)
    return [1000 * seconds for seconds in (*np.diff(times), exact, write)]


def main() -> None:
    with TemporaryDirectory() as few, TemporaryDirectory() as many:
        folders = [(Path(x), fill(Path(x), n)) for x, n in zip((few, many), SIZES, strict=True)]
        rounds = [[measure(*each, seed) for each in folders] for seed in range(1, ROUNDS + 1)]
    names = "start-up", "first request, moved", "first request, exact", "a write"
    for column, name in enumerate(names):
        small, large = (median(each[size][column] for each in rounds) for size in (0, 1))
        print(f"{name:22} {small:7.2f} ms {large:7.2f} ms  {large / small:.2f}x")


if __name__ == "__main__":
    main()
