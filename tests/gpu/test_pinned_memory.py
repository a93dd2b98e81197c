import random

from kvboost.cache.store import host_memory
from kvboost.cache.store.host_memory import PinnedMemory


def test_records_stay_whole_and_the_pinned_bytes_within_the_budget(simulated, monkeypatch):
    monkeypatch.setattr(host_memory, "MAX_SLAB_BYTES", 4096)
    memory, chance, held = PinnedMemory(10_500), random.Random(0), []
    for _ in range(2000):
        record = chance.randbytes(chance.choice([300, 300, 300, 17, 1100]))
        while (handle := memory.store(record)) is None:
            assert sum(len(x) for _, x in held) > 4000  # the rest may be in small pieces
            memory.free(held.pop(chance.randrange(len(held)))[0])
        held.append((handle, record))
        assert all(memory.read(handle) == record for handle, record in held)
    assert all(size.bit_count() == 1 for size in simulated.pinned_sizes)  # so PyTorch adds nothing
    assert 10_000 < sum(simulated.pinned_sizes) <= 10_500
    held, handle = [], None
    assert memory.store(bytes(4096)) is not None  # the free ranges have joined again


def test_a_freed_record_is_not_overwritten_while_it_is_being_read(simulated):
    memory = PinnedMemory(8)
    view = memory.read(handle := memory.store(b"12345678"))[2:]
    memory.free(handle)
    del handle
    assert (memory.store(b"new"), view) == (None, b"345678")
    del view
    assert memory.store(b"new") == b"new"
