"""The process that the fault tests kill. It imports no torch, so that it starts quickly."""

from itertools import cycle

from kvboost.cache.store.disk import DiskTier
from kvboost.cache.store.record import read_record


def write_for_ever(folder, quota, records, begun):
    disk = DiskTier(folder, bytes(16), quota)
    for record in cycle(records):
        disk.put(read_record(record)[0], record)
        begun.send(True)
