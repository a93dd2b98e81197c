import json

from kvboost.bench import streaming


def test_the_streaming_benchmark_compares_with_resident_and_accelerate(
    kvboost, folder, monkeypatch
):
    monkeypatch.setattr(streaming, "in_new_process", lambda run, *given: run(*given))
    flags = "--weight-budget=200KB", "--peer=resident", "--peer=accelerate", "--cold", "--json"
    out = kvboost("bench", "streaming", "--model", folder, "--new-tokens=4", *flags)[1]
    found = {each["setting"]: each for each in json.loads(out)["outcomes"]}
    assert [each["streamed_layers"] > 0 for each in found.values()] == [False, True, True, True]
    assert found["resident"]["token_ids"] == found["speculation on"]["token_ids"]
    assert {len(each["token_ids"]) for each in found.values()} == {4}
    assert kvboost("bench", "streaming", "--model", folder)[0] == 2


def test_the_speculation_benchmark_drafts_on_one_side_only(kvboost, folder, costs, steps):
    costs[:] = 1000, 0
    flags = "--task=edit", "--rounds=1", "--new-tokens=60", "--json"
    (gain,) = json.loads(kvboost("bench", "speculation", "--model", folder, *flags)[1])["gains"]
    assert (gain["same_tokens"], gain["guessed"] > 0) == (True, True)
    first = steps.index([1])
    assert steps[first : first + 59] == [[1]] * 59
