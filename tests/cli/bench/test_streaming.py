import json


def test_the_streaming_benchmark_compares_with_resident_and_accelerate(kvboost, folder, in_threads):
    flags = "--weight-budget=200KB", "--peer=resident", "--peer=accelerate", "--cold", "--json"
    out = kvboost("bench", "streaming", "--model", folder, "--new-tokens=4", *flags)[1]
    found = {each["setting"]: each for each in json.loads(out)["outcomes"]}
    assert [each["streamed_layers"] > 0 for each in found.values()] == [False, True, True, True]
    assert found["resident"]["token_ids"] == found["speculation on"]["token_ids"]
    assert {len(each["token_ids"]) for each in found.values()} == {4}
    assert kvboost("bench", "streaming", "--model", folder)[0] == 2


def test_a_budget_from_the_environment_spares_the_resident_run(
    kvboost, folder, in_threads, monkeypatch
):
    monkeypatch.setenv("KVBOOST_WEIGHT_BUDGET", "200KB")
    monkeypatch.setenv("KVBOOST_SPECULATION", "off")
    out = kvboost("bench", "streaming", "--model", folder, "--new-tokens=2", "--tokens=50")[1]
    resident, offloaded = (line.split() for line in out.strip().splitlines()[-2:])
    assert resident[:3] == ["resident", "3", "0"]
    assert (offloaded[:2], int(offloaded[3]) > 0) == (["speculation", "off"], True)


def test_accelerate_finds_a_model_in_a_subfolder(kvboost, folder, in_threads):
    flags = "--model", folder.parent, "--subfolder", folder.name, "--weight-budget=200KB"
    flags += "--peer=accelerate", "--speculation=off", "--new-tokens=2", "--tokens=50", "--json"
    _, theirs = json.loads(kvboost("bench", "streaming", *flags)[1])["outcomes"]
    assert (theirs["setting"], len(theirs["token_ids"])) == ("Accelerate", 2)
