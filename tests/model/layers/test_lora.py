import pytest
import torch
from peft import IA3Config, get_peft_model
from transformers import AutoModelForCausalLM

from kvboost import ModelError, OptionError
from kvboost.model.runner.batched import BatchedRunner
from kvboost.options import Generation
from scripts.small_models import small_model
from tests.adapters import save_adapter
from tests.bounds import assert_logits_within_rounding
from tests.models import assert_as_stock, text, tiny_model
from tests.server.hosts import until

KINDS = {
    "all": {},
    "ranks": {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"up_proj": 3}},
    "few": {
        "target_modules": ["q_proj", "down_proj"],
        "layers_to_transform": [1],
        "lora_alpha": 32,
    },
    "head": {"target_modules": ["lm_head", "k_proj"]},
}


def mixed(engine, prompt, names, tokens=5):
    client = engine._client
    sequences = [
        client.inputs.for_generation(prompt, Generation(tokens, adapter=name)) for name in names
    ]
    client.run(sequences)
    return [sequence.output.result(0) for sequence in sequences]


def test_a_batch_that_mixes_adapters_equals_peft_for_each(serve, tmp_path, monkeypatch):
    model, passes, forward = tiny_model(tie_word_embeddings=False), [], BatchedRunner._forward
    engine, oracles = serve(model), {None: model}
    for seed, (name, settings) in enumerate(KINDS.items()):
        oracles[name] = save_adapter(model, tmp_path / name, seed, **settings)
        engine.load_adapter(name, tmp_path / name)
    monkeypatch.setattr(
        BatchedRunner, "_forward", lambda *x: passes.append(len(x[1])) or forward(*x)
    )
    for cached in (0, 59):
        results = mixed(engine, text(0, 60), oracles)
        for oracle, result in zip(oracles.values(), results, strict=True):
            assert_as_stock(oracle, text(0, 60), result)
            assert result.cached_tokens == cached
    assert len({tuple(result.token_ids) for result in results}) == len(oracles)
    assert passes[:2] == [4, 1]  # the head gets only some rows, so its adapter runs alone


def test_an_adapter_leaves_the_other_rows_of_its_batch_bit_identical(serve, model, tmp_path):
    engine, oracle = serve(dtype=None), save_adapter(model, tmp_path)
    engine.load_adapter("a", tmp_path)
    alone = [engine.generate(text(0, 60), 1, "baseline", adapter=name) for name in (None, "a")]
    for one, other in zip(alone, mixed(engine, text(0, 60), (None, "a")), strict=True):
        assert torch.equal(one.first_token_logits, other.first_token_logits)
    assert_logits_within_rounding(alone[1].first_token_logits, oracle, text(0, 60))
    assert engine.generate([7, *text(0, 60), *text(1, 20)], 1, adapter="a").moved_tokens


@pytest.mark.parametrize("family", ["gpt2", "bloom", "lfm2"])
def test_models_that_cannot_move_text_take_adapters(serve, tmp_path, family):
    model = small_model(family)
    engine, oracle = serve(model, strict=False), save_adapter(model, tmp_path)
    engine.load_adapter("a", tmp_path)
    for own, result in zip((model, oracle), mixed(engine, text(0, 40), (None, "a")), strict=True):
        assert_as_stock(own, text(0, 40), result)


def test_replacing_an_adapter_reuses_nothing_of_it_and_keeps_the_rest(serve, model, tmp_path):
    engine, prompt, path = serve(disk_cache_dir=tmp_path / "kv"), text(0, 60), tmp_path / "a"
    old = save_adapter(model, path)
    engine.load_adapter("a", path)
    assert [engine.warm(prompt, adapter=name) for name in (None, "a")] == [1, 1]
    running = engine.stream(prompt, 9, adapter="a", ignore_eos=True)
    next(running)
    new = save_adapter(model, path, seed=1)
    engine.load_adapter("a", path)
    list(running)
    assert_as_stock(old, prompt, running.result)
    assert_as_stock(new, prompt, result := engine.generate(prompt, 4, adapter="a"))
    assert (result.cached_tokens, engine.explain(prompt).cached_tokens) == (0, 59)

    chunks = engine.cache_stats()["hot_chunks"]
    engine.unload_adapter("a")
    assert (engine.adapters, engine.cache_stats()["hot_chunks"]) == ((), chunks - 1)
    for call in (lambda: engine.generate(prompt, adapter="a"), lambda: engine.unload_adapter("a")):
        with pytest.raises(OptionError, match="no adapter 'a' is loaded"):
            call()


def test_an_adapter_that_names_another_model_of_the_same_shape_is_warned_of(
    serve, folder, tmp_path
):
    save_adapter(AutoModelForCausalLM.from_pretrained(folder), tmp_path)
    (other := tiny_model()).name_or_path = "someone/other"
    with pytest.warns(UserWarning, match=f"made for '{folder.name}', not 'other'"):
        serve(other).load_adapter("a", tmp_path)


def test_healing_prefills_with_the_requests_adapter(serve, model, tmp_path):
    engine, oracle = serve(heal=True), save_adapter(model, tmp_path)
    engine.load_adapter("a", tmp_path)
    engine.warm(text(0, 200), adapter="a")
    prompt = [1, *text(0, 220)]
    assert engine.generate(prompt, 2, adapter="a").moved_tokens
    until(lambda: engine.cache_stats()["healed_requests"])
    assert_as_stock(oracle, prompt, result := engine.generate(prompt, 2, adapter="a"))
    assert result.cached_tokens == 220


def truncated(path):
    save_adapter(tiny_model(), path)
    (file := path / "adapter_model.safetensors").write_bytes(file.read_bytes()[:-9])


@pytest.mark.parametrize(
    ("write", "reason"),
    [
        (lambda path: save_adapter(tiny_model(hidden_size=32), path), "for another model"),
        (
            lambda path: save_adapter(
                tiny_model(num_hidden_layers=2), path, target_modules=["q_proj"]
            ),
            "nothing for.*layers.2",
        ),
        (
            lambda path: save_adapter(tiny_model(num_hidden_layers=4), path),
            "no place for.*layers.3",
        ),
        (lambda path: save_adapter(small_model("gpt2"), path), "for another model"),
        (lambda path: save_adapter(tiny_model(), path, use_dora=True), "use_dora is not served"),
        (lambda path: save_adapter(tiny_model(), path, init_lora_weights="pissa"), "init_lora"),
        (lambda path: save_adapter(tiny_model(), path, modules_to_save=["norm"]), "modules_to"),
        (lambda path: save_adapter(tiny_model(), path, target_modules=["embed_tokens"]), "linear"),
        (lambda path: get_peft_model(tiny_model(), IA3Config()).save_pretrained(path), "only LoRA"),
        (truncated, "does not load"),
        (lambda path: path.mkdir(), "no adapter_config.json"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_an_adapter_that_does_not_fit_is_refused_and_the_old_one_stays(
    serve, model, tmp_path, write, reason
):
    engine, oracle = serve(), save_adapter(model, tmp_path / "good")
    engine.load_adapter("a", tmp_path / "good")
    write(tmp_path / "bad")
    with pytest.raises(ModelError, match=reason):
        engine.load_adapter("a", tmp_path / "bad")
    assert_as_stock(oracle, text(0, 9), engine.generate(text(0, 9), 1, adapter="a"))
