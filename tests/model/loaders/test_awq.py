import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from kvboost import KVBoost, ModelError
from kvboost.model.layers.replacements import linears_of
from kvboost.model.loaders.awq import AwqLinear
from kvboost.sampling.divergence import divergence
from tests.awq_files import words, write_awq
from tests.bounds import assert_logits_within_rounding
from tests.families import check_family, stock
from tests.models import real_model, real_tokenizer, tiny_model


def qwen(**more):
    return tiny_model("qwen2", hidden_size=256, intermediate_size=256, **more)


def test_the_packing_is_that_of_compressed_tensors():
    from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter

    quants, zeros = torch.randint(16, (64, 24)), torch.randint(16, (2, 24))
    unpack_rows = AutoAWQConverter.unpack_awq(words(quants), words(zeros), 4)
    theirs = [x & 15 for x in AutoAWQConverter.reverse_awq_order(*unpack_rows, 4)]
    layer = AwqLinear(
        (24, 64), qweight=words(quants), qzeros=words(zeros), scales=torch.ones(2, 24)
    )
    ours = layer.quantized(slice(0, 24)).dequantize()
    assert [x.tolist() for x in theirs] == [quants.tolist(), zeros.tolist()]
    assert ours.T.tolist() == (theirs[0] - theirs[1].repeat_interleave(32, 0)).tolist()


@pytest.mark.parametrize("group", [32, 128, 256])
def test_a_checkpoint_matches_its_dequantized_weights_and_stays_packed(
    tmp_path, tokenizer, group, monkeypatch
):
    monkeypatch.setattr("kvboost.model.layers.weights.STRIP", 1)
    model = qwen()
    for name, x in model.named_parameters():
        x /= 1 if "norm" in name else 2
    oracle = write_awq(model, tokenizer, tmp_path, group)
    check_family(oracle, KVBoost.from_pretrained(tmp_path, dtype="float32"))
    check_family(
        oracle,
        engine := KVBoost.from_pretrained(
            tmp_path, weight_budget="800KB" if group == 128 else None
        ),
    )
    layers = engine._client.runner._model.model.layers
    bits = {8 * x.matrix.weight.nbytes / x.matrix.outputs / 256 for x in linears_of(layers)}
    assert (bits, engine.support.fused_layers) == ({4 + 24 / group}, 3)


def test_finding_the_format_does_not_page_in_the_weights(tmp_path):
    def layer(inputs):
        (path := tmp_path / f"{inputs}").write_bytes(bytes(4096 * inputs))
        weight = torch.from_file(str(path), size=1024 * inputs, dtype=torch.int32).view(inputs, -1)
        zeros, scales = weight[: inputs // 128], torch.ones(inputs // 128, 8192).half()
        return AwqLinear((8192, inputs), qweight=weight, qzeros=zeros, scales=scales)

    expected, large = layer(128).quantized(slice(0, 1)).quant_format, layer(1 << 14)  # 64 MiB
    before = psutil.Process().memory_info().rss
    assert large.quant_format == expected
    assert psutil.Process().memory_info().rss - before < 32 << 20


def test_smollm2_in_four_bits(tmp_path):
    oracle = write_awq(real_model(), real_tokenizer(), tmp_path)
    ids = real_tokenizer().encode("The capital of France is")
    result = KVBoost.from_pretrained(tmp_path).generate(ids, 8)
    assert_logits_within_rounding(result.first_token_logits, oracle, ids, int8=True)
    assert "Paris" in result.output_text
    expected, original = stock(oracle, ids)[-1], stock(real_model(), ids)[-1]
    # Rounding activations to int8 must add little to what rounding the weights has cost.
    assert divergence(expected, result.first_token_logits) < 0.1 * divergence(original, expected)
    unrounded = KVBoost.from_pretrained(tmp_path, dtype="float32").generate(ids, 1)
    assert (unrounded.first_token_logits - expected).abs().max() < 0.01


@pytest.mark.parametrize("settings", [{"version": "gemv"}, {"bits": 8}, {"zero_point": False}])
def test_other_layouts_are_refused(tmp_path, tokenizer, settings):
    write_awq(qwen(), tokenizer, tmp_path, **settings)
    with pytest.raises(ModelError, match="only 4 bits in the GEMM layout"):
        KVBoost.from_pretrained(tmp_path)


def test_a_layer_without_its_zeros_is_refused(tmp_path, tokenizer):
    write_awq(qwen(), tokenizer, tmp_path)
    tensors = {k: x.clone() for k, x in load_file(tmp_path / "model.safetensors").items()}
    del tensors["model.layers.1.mlp.up_proj.qzeros"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ModelError, match=r"layers\.1\.mlp\.up_proj of .* has no qzeros"):
        KVBoost.from_pretrained(tmp_path)
