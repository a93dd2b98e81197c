import json

from tests.models import REAL


def test_bench_chunks_compares_every_strategy(kvboost):
    out = kvboost("bench", "chunks", "--model", REAL, "--requests", 20, "--json")[1]
    outcomes = {each["strategy"]: each for each in json.loads(out)["outcomes"][4:]}
    assert all(each["found"] > 0.3 for each in outcomes.values())
    assert outcomes["document"]["stored_per_slot"] > outcomes["fixed"]["stored_per_slot"]
    assert (
        outcomes["document"]["chunks"]
        < outcomes["fixed"]["chunks"]
        < outcomes["semantic"]["chunks"]
    )
