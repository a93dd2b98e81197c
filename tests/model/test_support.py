import shutil

import pytest
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from kvboost import KVBoost, ModelError, OptionError
from scripts.small_models import small_model
from tests.models import tiny_model


def test_gpt2_is_refused_with_the_reason():
    with pytest.raises(ValueError, match=r"gpt2.*not rotary"):
        KVBoost.from_pretrained("gpt2", strict=True)


def peeks(module, given, out):
    return out + out.mean(1, keepdim=True)


def changed(change):
    model = tiny_model()
    change(model)
    return model


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: tiny_model("bert"), "bert model is encoder-only"),
        (lambda: small_model("openai-gpt"), "keeps no cache"),
        (lambda: changed(lambda m: m.model.norm.register_forward_hook(peeks)), "bidirectional"),
        (lambda: tiny_model(is_causal=False), "both directions"),
        (lambda: tiny_model().model, "does not generate"),
        (lambda: tiny_model().to("meta"), "not loaded"),
        (lambda: get_peft_model(tiny_model(), LoraConfig()), "PEFT adapter"),
        (lambda: changed(lambda m: setattr(m.model.norm, "forward", abs)), "model.norm"),
        (lambda: "a/name", "from_pretrained"),
    ],
)
def test_a_model_that_would_give_wrong_results_is_refused(make, reason, tokenizer):
    with pytest.raises(ModelError, match=reason):
        KVBoost(make(), tokenizer, strict=False)


def test_a_missing_model_is_named(tmp_path):
    with pytest.raises(ModelError, match="nowhere"):
        KVBoost.from_pretrained(tmp_path / "nowhere")


def drop_a_weight(path):
    weights = load_file(path / "model.safetensors")
    del weights["model.norm.weight"]
    save_file({k: v.clone() for k, v in weights.items()}, path / "model.safetensors")


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (drop_a_weight, "lacks weights, such as model.norm.weight"),
        (lambda path: (path / "model.safetensors").write_bytes(b"short"), "weights"),
        (lambda path: [each.unlink() for each in path.glob("tokenizer*")], "tokenizer"),
    ],
)
def test_a_damaged_folder_is_refused(folder, tmp_path, damage, reason):
    damage(shutil.copytree(folder, tmp_path / "copy"))
    with pytest.raises(ModelError, match=reason):
        KVBoost.from_pretrained(tmp_path / "copy")


def test_an_absent_device_is_named(serve):
    with pytest.raises(OptionError, match="cuda:99 is not present"):
        serve(device="cuda:99")


@pytest.mark.parametrize(
    ("family", "reason"),
    [
        ("bert", "encoder-only"),
        ("distilbert", "encoder-only"),
        ("t5", "encoder-decoder"),
        ("vit", "not a causal"),
    ],
)
def test_a_model_that_is_not_causal_is_refused_by_its_config(tmp_path, family, reason):
    AutoConfig.for_model(family).save_pretrained(tmp_path)
    with pytest.raises(ModelError, match=reason):
        KVBoost.from_pretrained(tmp_path, strict=False)
