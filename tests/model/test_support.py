import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvboost import KVBoost, ModelError, OptionError
from tests.models import tiny_model


def test_gpt2_is_refused_with_the_reason():
    with pytest.raises(ValueError, match=r"gpt2.*not rotary"):
        KVBoost.from_pretrained("gpt2")


class Adapted(torch.nn.Linear):
    pass


def changed(change):
    model = tiny_model()
    change(model)
    return model


LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [2.0] * 8}


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: tiny_model("gemma2"), "gemma2 models are not supported"),
        (lambda: tiny_model(rope_parameters=LONGROPE | {"factor": 2.0}), "longrope"),
        (lambda: tiny_model(partial_rotary_factor=0.5), "partial_rotary_factor"),
        (lambda: tiny_model(is_causal=False), "both directions"),
        (lambda: tiny_model().model, "does not generate"),
        (lambda: tiny_model().to("meta"), "not loaded"),
        (lambda: changed(lambda m: setattr(m, "lm_head", Adapted(64, 258))), "lm_head .Adapted"),
        (lambda: changed(lambda m: setattr(m.model.norm, "forward", abs)), "model.norm"),
        (lambda: "a/name", "from_pretrained"),
    ],
)
def test_a_model_that_would_go_wrong_is_refused(make, reason, tokenizer):
    with pytest.raises(ModelError, match=reason):
        KVBoost(make(), tokenizer)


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
