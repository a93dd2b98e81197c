import json


def test_the_speculation_benchmark_drafts_on_one_side_only(kvboost, folder, costs, steps):
    costs[:] = 1000, 0
    flags = "--task=edit", "--rounds=1", "--new-tokens=60", "--json"
    (gain,) = json.loads(kvboost("bench", "speculation", "--model", folder, *flags)[1])["gains"]
    assert (gain["same_tokens"], gain["guessed"] > 0) == (True, True)
    first = steps.index([1])
    assert steps[first : first + 59] == [[1]] * 59
