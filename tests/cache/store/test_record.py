"""Tests of the record parser, on intact and on arbitrary bytes."""

import math
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvboost.cache.store.catalog import Catalog
from kvboost.cache.store.record import (
    FIXED_FIELDS,
    DamagedRecordError,
    RecordHeader,
    checksum,
    header_size,
    read_header,
    read_record,
    write_record,
)

HEADER = RecordHeader(
    *(bytes([n]) * 16 for n in range(4)), math.inf, 128, np.arange(30, dtype=np.int32)
)
RECORD = write_record(HEADER, b"keys and values")


def test_a_record_reads_back():
    header, kv = read_record(RECORD)
    assert header.is_same_chunk(HEADER)
    assert (header.expires, bytes(kv)) == (math.inf, b"keys and values")


def test_every_flipped_bit_and_every_other_length_is_noticed():
    whole = int.from_bytes(RECORD)
    flipped = [(whole ^ 1 << bit).to_bytes(len(RECORD)) for bit in range(8 * len(RECORD))]
    for data in [*flipped, *(RECORD[:end] for end in range(len(RECORD))), RECORD + b"\0"]:
        with pytest.raises(DamagedRecordError):
            read_record(data)


edits = st.lists(st.tuples(st.integers(0, len(RECORD)), st.integers(0, 8), st.binary(max_size=8)))


@settings(max_examples=1500)
@given(edits, st.booleans())
def test_no_bytes_do_more_than_raise_damaged_even_with_a_right_checksum(changes, signed):
    data = bytearray(RECORD)
    for at, dropped, put in changes:
        data[at : at + (len(put) if signed else dropped)] = put
    if signed and (end := header_size(data)) <= len(data):
        data[end - 16 : end] = checksum(data[: end - 16])
    with suppress(DamagedRecordError):
        header, catalog = read_header(bytes(data)), Catalog()
        assert FIXED_FIELDS.size + 4 * len(header.tokens) < len(data)
        catalog.add("address", header)
        assert catalog.exact_hits(b"", HEADER.tokens, 0, 0) == []
        assert bytes(read_record(bytes(data))[1]) == b"keys and values"
