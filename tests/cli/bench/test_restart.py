import json

from kvboost.bench import processes, restart


def test_bench_restart_measures_a_new_process(kvboost, folder, monkeypatch):
    def fill_here(work, *given):  # the process that reads the tier is still another one
        is_filling = work is restart._fill_tiers
        return work(*given) if is_filling else processes.in_new_process(work, *given)

    monkeypatch.setattr(restart, "in_new_process", fill_here)
    given = "--model", folder, "--rounds", 1, "--passages", 2, "--json"
    code, out, _ = kvboost("bench", "restart", *given)
    found = {(each["workload"], each["tier"]): each for each in json.loads(out)["outcomes"]}
    assert (code, len(found)) == (0, 4)
    assert found["document", "disk"]["same_logits"]
    assert found["rag", "disk"]["reused"] == found["rag", "memory"]["reused"] > 0.3
