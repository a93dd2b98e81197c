"""Model folders as training and fine-tuning tools leave them."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvboost import KVBoost, ModelError
from kvboost.model import load_pretrained
from kvboost.model.loaders.fingerprint import fingerprint
from kvboost.model.loaders.pretrained import load_model
from kvboost.options import Options
from tests.families import stock
from tests.models import EOS, assert_as_stock, byte_tokenizer, text, tiny_model

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
PROMPT = text(0, 12)


@pytest.fixture
def path(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "model")


@pytest.fixture(scope="module")
def base():
    """The model that `folder` holds."""
    return tiny_model(max_position_embeddings=4096)


@pytest.fixture(scope="module")
def tuned():
    model = tiny_model(max_position_embeddings=4096)
    model.model.layers[1].self_attn.v_proj.weight.neg_()
    return model


def load(path, **options):
    return load_pretrained(path, Options(dtype="float32", **options))


def assert_loads_as(expected, path, **options):
    torch.testing.assert_close(stock(load(path, **options)[0], PROMPT), stock(expected, PROMPT))


def weights_of(path):
    return {key: x.clone() for key, x in load_file(path / SINGLE).items()}


def rewrite(path, change):
    save_file(change(weights_of(path)), path / SINGLE)


def add(tensors):
    return lambda path: rewrite(path, lambda weights: weights | tensors)


def update(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def configure(**changes):
    return lambda path: update(path / "config.json", **changes)


def shard(model, path, size="100KB"):
    """Save shards beside whatever the folder holds."""
    model.save_pretrained(scratch := path.parent / f"shards-{size}", max_shard_size=size)
    for file in scratch.glob("model*"):
        shutil.copy(file, path)


def with_bom(file):
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes())


def remove(path, *patterns):
    for pattern in patterns:
        for file in path.glob(pattern):
            file.unlink()


def test_a_folder_has_the_fingerprint_that_transformers_gives_it(folder, base):
    theirs = type(base).from_pretrained(folder)
    assert fingerprint(load_pretrained(folder, Options())[0]) == fingerprint(theirs)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda key: f"_orig_mod.{key}",
        lambda key: f"module._orig_mod.{key}",
        lambda key: f"base_model.model.{key}",
        lambda key: key.replace(".mlp", "._fsdp_wrapped_module._checkpoint_wrapped_module.mlp"),
        lambda key: key.removeprefix("model."),
    ],
)
def test_the_names_of_a_wrapped_model_are_unwrapped(path, base, wrap):
    rewrite(path, lambda weights: {wrap(key): x for key, x in weights.items()})
    assert_loads_as(base, path)


def test_tensors_that_cannot_change_the_logits_are_left_out(path, base, caplog):
    names = (
        "model.layers.0.self_attn.rotary_emb.inv_freq",
        "model.layers.0.self_attn.k_scale",
        "model.layers.3.eh_proj.weight",
        "model.visual.blocks.0.weight",
        "v_head.summary.weight",
    )
    zero_bias = {"model.layers.0.mlp.up_proj.bias": torch.zeros(88)}
    add({name: torch.ones(4) for name in names} | zero_bias)(path)
    update(path / "config.json", num_nextn_predict_layers=1)
    assert_loads_as(base, path)
    assert "['model.layers.3', 'model.visual', 'v_head']" in caplog.text


def test_a_stale_index_is_passed_over(path, base, tuned):
    shard(tuned, path)
    stale = (path / INDEX).read_text()
    remove(path, "model-*")
    assert_loads_as(base, path)
    shard(tuned, path, "200KB")
    remove(path, SINGLE)
    (path / INDEX).write_text(stale)
    assert_loads_as(tuned, path)


def test_a_single_file_beside_shards_must_agree_with_them(path, base, tuned):
    shard(base, path)
    assert_loads_as(base, path)
    shard(tuned, path)
    with pytest.raises(ModelError, match=r"different weights in model.safetensors and in the sh"):
        load(path)


def test_a_pickle_beside_safetensors_matters_if_it_is_newer_and_differs(path, base, tuned):
    torch.save(base.state_dict(), pickle := path / "pytorch_model.bin")
    assert_loads_as(base, path)
    torch.save(tuned.state_dict(), pickle)
    with pytest.raises(ModelError, match=r"different weights in .* pytorch_model.bin"):
        load(path)
    assert_loads_as(base, path, use_safetensors=True)
    assert_loads_as(tuned, path, use_safetensors=False)
    os.utime(pickle, (0, 0))
    assert_loads_as(base, path)


def test_an_adapter_beside_full_weights_is_refused_but_a_leftover_config_is_not(path, base, caplog):
    (path / "adapter_config.json").write_text('{"base_model_name_or_path": "elsewhere"}')
    assert_loads_as(base, path)
    assert "adapter" not in caplog.text
    save_file({"lora_A": torch.ones(1)}, path / "adapter_model.safetensors")
    with pytest.raises(ModelError, match="an adapter beside full weights"):
        load(path)


def test_a_compression_config_that_quantizes_nothing_stays_in_the_config(path, base):
    update(path / "config.json", compression_config={"sparsity_config": {"format": "dense"}})
    assert_loads_as(base, path)
    assert load_model(path, Options()).config.compression_config


def test_a_stored_copy_of_a_computed_buffer_is_ignored(tmp_path):
    (model := tiny_model("gemma")).save_pretrained(tmp_path)
    tensors = {name: x.clone() for name, x in model.state_dict().items()}
    scale = {"model.embed_tokens.embed_scale": model.model.embed_tokens.embed_scale}
    save_file(tensors | scale, tmp_path / SINGLE)
    assert torch.equal(load_model(tmp_path, Options()).lm_head.weight, model.lm_head.weight)


def test_a_trained_head_is_used_although_the_config_ties_it(path):
    untied = tiny_model(max_position_embeddings=4096, tie_word_embeddings=False)
    save_file(untied.state_dict(), path / SINGLE)
    update(path / "config.json", use_cache=False)
    assert_as_stock(
        untied, PROMPT, KVBoost.from_pretrained(path, dtype="float32").generate(PROMPT, 3)
    )


@pytest.mark.parametrize("stale", [{"load_in_4bit": True}, {"quant_method": "awq", "bits": 4}])
def test_a_quantization_config_over_16_bit_weights_is_ignored(path, base, stale):
    update(path / "config.json", quantization_config=stale)
    assert_loads_as(base, path)


def test_a_checkpoint_in_a_subfolder_uses_the_tokenizer_of_its_run(path, tuned):
    tuned.save_pretrained(path / "checkpoint-20")
    assert_loads_as(tuned, path, subfolder="checkpoint-20")


def test_a_variant_is_loaded(path, tuned):
    tuned.save_pretrained(path, variant="ema", max_shard_size="100KB")
    assert_loads_as(tuned, path, variant="ema")


def chat_tokenizer(path):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|end|>"]})
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}<|end|>\n{% endfor %}"
    tokenizer.save_pretrained(path)


def test_generation_ends_at_the_eos_of_the_config_the_tokenizer_and_the_template(path):
    tiny_model(vocab_size=260).save_pretrained(path)
    chat_tokenizer(path)
    update(path / "generation_config.json", eos_token_id=7)
    with_bom(path / "generation_config.json")
    assert load(path)[0].generation_config.eos_token_id == [7, EOS, 258]
    remove(path, "generation_config.json")
    update(path / "config.json", eos_token_id=[5, 6])
    assert load(path)[0].generation_config.eos_token_id == [5, 6, EOS, 258]


def test_an_end_token_without_an_embedding_is_reported(path, caplog):
    chat_tokenizer(path)
    assert load(path)[0].generation_config.eos_token_id == [EOS]
    assert "'<|end|>' has no embedding" in caplog.text


def test_the_chat_template_comes_from_its_own_file_first(path, caplog):
    (path / "chat_template.jinja").write_text("\ufeffnew", "utf-8")
    update(path / "tokenizer_config.json", chat_template="old")
    assert load(path)[1].chat_template == "new"
    assert "different chat templates" in caplog.text
    remove(path, "chat_template.jinja")
    update(path / "tokenizer_config.json", chat_template=None)
    (path / "chat_template.json").write_text('{"chat_template": "of the processor"}')
    assert load(path)[1].chat_template == "of the processor"


def only_adapter(*also_removed):
    def change(path):
        remove(path, SINGLE, *also_removed)
        (path / "adapter_config.json").write_text('{"base_model_name_or_path": "owner/base"}')

    return change


def only_checkpoints(path):
    for step in (500, 1000):
        (path / f"checkpoint-{step}").mkdir()
        shutil.copy(path / "config.json", path / f"checkpoint-{step}")
    remove(path, SINGLE, "config.json")


def without_a_shard(path):
    shard(tiny_model(), path)
    remove(path, SINGLE, "model-00002-*")


def with_an_index_that_leaves(path):
    (path / SINGLE).rename(path.parent / SINGLE)
    (path / INDEX).write_text(json.dumps({"weight_map": {"x": f"../{SINGLE}"}}))


def replaced_by(name):
    return lambda path: (path / SINGLE).rename(path / name)


def as_pointer(file):
    return lambda path: (path / file).write_text("version https://git-lfs.github.com/spec/v1\n")


UP = "model.layers.0.mlp.up_proj"
REFUSALS = {
    "only an adapter; serve owner/base": only_adapter("config.json"),
    "holds only an adapter": only_adapter(),
    r"subfolders, such as \S*checkpoint-1000": only_checkpoints,
    "has no config.json; copy it": lambda path: remove(path, "config.json"),
    "has no tokenizer files": lambda path: remove(path, "tokenizer*"),
    "zero_to_fp32.py": replaced_by("global_step20"),
    "accelerate merge-weights": replaced_by("__0_0.distcp"),
    "rename it to model.safetensors": replaced_by("final.safetensors"),
    "lacks model-00002-of": without_a_shard,
    "outside its folder": with_an_index_that_leaves,
    "model.safetensors is only a Git LFS pointer": as_pointer(SINGLE),
    "tokenizer.json is only a Git LFS pointer": as_pointer("tokenizer.json"),
    "model.safetensors are cut short": lambda path: os.truncate(path / SINGLE, 100_000),
    "tokenizer.json is not valid JSON": lambda path: os.truncate(path / "tokenizer.json", 99),
    "generation_config.json is not valid": lambda path: os.truncate(
        path / "generation_config.json", 9
    ),
    "/config.json starts with a byte order mark": lambda path: with_bom(path / "config.json"),
    "tokenizer_config.json starts with": lambda path: with_bom(path / "tokenizer_config.json"),
    "'vocab_size'.* expected int": configure(vocab_size="258"),
    "'SILU' is missing or unknown": configure(hidden_act="SILU"),
    "eos_token_id is '2'": lambda path: update(path / "generation_config.json", eos_token_id="2"),
    "merge_and_unload": add({f"{UP}.base_layer.weight": torch.ones(88, 64)}),
    "one rank of DeepSpeed or FSDP": add({f"{UP}.weight": torch.ones(0)}),
    "set vocab_size to 258": configure(vocab_size=256),
    "set tie_word_embeddings": configure(tie_word_embeddings=False),
    "more layers than the 2 of its config": configure(num_hidden_layers=2),
    f"does not use, such as {UP}.bias": add({f"{UP}.bias": torch.ones(88)}),
    "does not use, such as lm_head.bias": add({"lm_head.bias": torch.ones(258)}),
    "does not use, such as .*q_norm": add(
        {"model.layers.0.self_attn.q_norm.weight": torch.ones(4)}
    ),
    "is quantized, but has no quantization_config": add(
        {f"{UP}.weight": torch.ones(88, 64).char()}
    ),
    "the bitnet method": configure(quantization_config={"quant_method": "bitnet"}),
}


@pytest.mark.parametrize("advice", REFUSALS)
def test_a_folder_that_cannot_be_served_is_refused_with_what_to_do(path, advice):
    REFUSALS[advice](path)
    with pytest.raises(ModelError, match=advice):
        load(path)


def test_a_models_own_code_runs_only_if_it_is_trusted(path, base, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    monkeypatch.syspath_prepend(tmp_path / "code")
    code = "from transformers import LlamaForCausalLM\nclass Own(LlamaForCausalLM): pass\n"
    (path / "own.py").write_text(code)
    update(path / "config.json", auto_map={"AutoModelForCausalLM": "own.Own"})
    assert type(load(path)[0]) is type(base)
    assert type(load(path, trust_remote_code=True)[0]).__name__ == "Own"
