"""GPTQ, compressed-tensors and FP8 checkpoints, and what an AWQ one holds beside its matrices."""

import copy
import json

import pytest
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from torch.nn import functional
from transformers import AutoModelForCausalLM, Gemma3Config

from kvboost import KVBoost, ModelError
from kvboost.model import load_model
from kvboost.model.layers.replacements import linears_of
from kvboost.model.layers.weights import QuantizedModule
from kvboost.options import Options
from tests.awq_files import awq_tensors
from tests.families import stock
from tests.models import assert_as_stock, text, tiny_model

PROMPT = text(0, 20)
UP = "model.layers.0.mlp.up_proj"


def small(family="llama", **changes):
    """No group of 128 divides its MLP's 192 inputs."""
    sizes = {"hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 1}
    return tiny_model(family, **sizes | changes)


@pytest.fixture
def write(tmp_path, tokenizer):
    """Writes a checkpoint, and returns the `transformers` model with the weights that it encodes.

    `encode` rounds a matrix in place, and returns its tensors.
    """

    def write(model, encode, settings, is_quantized=lambda key: "layers." in key):
        model.save_pretrained(tmp_path)  # in the names of real checkpoints
        tokenizer.save_pretrained(tmp_path)
        rounded = {key: x.clone() for key, x in load_file(tmp_path / "model.safetensors").items()}
        tensors = {}
        for key, x in rounded.items():
            if x.ndim == 2 and len(x) % 32 == 0 and is_quantized(key):
                layer = key.removesuffix(".weight")
                tensors |= {f"{layer}.{last}": y.contiguous() for last, y in encode(x).items()}
            else:
                tensors[key] = x
        save_file(tensors, tmp_path / "model.safetensors")
        configure(tmp_path, quantization_config=settings)
        config = copy.deepcopy(model.config)
        return type(model).from_pretrained(None, config=config, state_dict=rounded)

    return write


def configure(path, **changes):
    file = path / "config.json"
    changes = {key: x for key, x in changes.items() if x is not None}
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def change_tensors(path, changes):
    tensors = {key: x.clone() for key, x in load_file(path / "model.safetensors").items()} | changes
    save_file({key: x for key, x in tensors.items() if x is not None}, path / "model.safetensors")


def assert_served_as(oracle, path, **options):
    engine = KVBoost.from_pretrained(path, dtype="float32", **options)
    assert_as_stock(oracle, PROMPT, engine.generate(PROMPT, 2, ignore_eos=True))


def assert_packed_and_close(oracle, path, most_bits):
    """The default kernels round activations to int8, so their logits are only near the oracle's."""
    engine, expected = KVBoost.from_pretrained(path), stock(oracle, PROMPT)[-1]
    error = engine.generate(PROMPT, 1).first_token_logits - expected
    assert error.norm() < 0.1 * expected.norm()
    matrices = [x.matrix for x in linears_of(engine._client.runner._model.model.layers)]
    bits = [8 * x.weight.nbytes / x.outputs / x.inputs for x in matrices if x.quant_format]
    assert len(bits) >= 6
    assert max(bits) <= most_bits


def assert_same_matrices(oracle, path, tolerance):
    layers = load_model(path, Options()).named_modules()
    layers = {name: x for name, x in layers if isinstance(x, QuantizedModule)}
    assert layers
    for name, layer in layers.items():
        expected = oracle.get_submodule(name).weight
        assert (layer.dequantize() - expected).norm() <= tolerance * expected.norm()
    return set(layers)


def awq(x):
    return awq_tensors(x, 32)


AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32}


@pytest.mark.parametrize(
    ("family", "down"), [("starcoder2", "c_proj"), ("gpt_neox", "dense_4h_to_h")]
)
def test_awq_divides_an_activation_by_its_scales(write, tmp_path, family, down):
    oracle = write(small(family), awq, AWQ)
    scales = torch.linspace(0.5, 2, 192)
    name = next(name for name, _ in oracle.named_modules() if name.endswith("mlp"))
    change_tensors(tmp_path, {f"{name}.act.scales": scales})
    oracle.get_submodule(f"{name}.{down}").weight.data /= scales
    assert_served_as(oracle, tmp_path)


def test_a_stored_buffer_is_read_and_may_not_be_missing(write, tmp_path):
    sizes = {"head_dim": 32, "global_head_dim": 32, "hidden_size_per_layer_input": 0}
    model = small("gemma4_text", **sizes, layer_types=["full_attention"])
    model.model.layers[0].layer_scalar.fill_(0.25)
    write(model, awq, AWQ)
    assert load_model(tmp_path, Options()).model.layers[0].layer_scalar == 0.25
    change_tensors(tmp_path, {"model.layers.0.layer_scalar": None})
    with pytest.raises(ModelError, match=r"lacks weights, such as .*layer_scalar"):
        load_model(tmp_path, Options())


def test_a_quantized_checkpoint_keeps_a_head_that_differs_from_its_embeddings(write, tmp_path):
    oracle = write(small(tie_word_embeddings=False), awq, AWQ)
    configure(tmp_path, tie_word_embeddings=True)
    assert_served_as(oracle, tmp_path)


def gptq(bits, group, version=1, symmetric=False, act_order=False):
    """Return an encoder. Its words come from compressed-tensors, which packs as GPTQ does."""
    top, middle, generator = (1 << bits) - 1, 1 << bits - 1, torch.Generator().manual_seed(0)

    def words(unsigned):
        return pack_to_int32((unsigned - middle).to(torch.int8), bits)

    def encode(x):
        outputs, inputs = x.shape
        groups = torch.arange(inputs) // (group if group > 0 else inputs)
        if act_order:
            groups = groups[torch.randperm(inputs, generator=generator)]
        grid = outputs, int(groups.max()) + 1
        scales = ((0.4 + 0.3 * torch.rand(grid, generator=generator)) / top).half()
        zeros = torch.randint(top + 1, grid, generator=generator)
        zeros = torch.full(grid, middle) if symmetric else zeros
        quants = ((x / scales[:, groups]).round() + zeros[:, groups]).clamp(0, top)
        x.copy_((quants - zeros[:, groups]) * scales[:, groups].float())
        return {
            "qweight": words(quants).T,
            "qzeros": words(zeros.T - int(version == 1) & top),
            "scales": scales.T,
            "g_idx": groups.int(),
        }

    layout = "gptq" if version == 1 else "gptq_v2"
    settings = {"bits": bits, "group_size": group, "desc_act": act_order, "sym": symmetric}
    return encode, settings | {"quant_method": "gptq", "checkpoint_format": layout}


@pytest.mark.parametrize(
    "scheme",
    [(4, 128, 1, True), (4, 32, 2), (8, -1, 1), (2, 64, 1), (3, 32, 2), (3, 128, 1, False, True)],
)
def test_gptq_weights_are_read_exactly(write, tmp_path, scheme):
    oracle = write(small(), *gptq(*scheme))
    assert len(assert_same_matrices(oracle, tmp_path, 1e-7)) == 7
    assert_packed_and_close(oracle, tmp_path, scheme[0] + 0.75)


def test_gptq_with_act_order_is_served_packed(write, tmp_path, monkeypatch):
    monkeypatch.setattr("kvboost.model.layers.weights.STRIP", 1)
    oracle = write(small(), *gptq(4, 64, symmetric=True, act_order=True))
    assert_served_as(oracle, tmp_path)
    assert_packed_and_close(oracle, tmp_path, 4.25)


def test_gptq_settings_may_be_in_a_file_of_their_own(write, tmp_path):
    oracle = write(small(), gptq(4, 32)[0], None)
    with pytest.raises(ModelError, match="is quantized, but has no quantization_config"):
        load_model(tmp_path, Options())
    (tmp_path / "quantize_config.json").write_text('{"bits": 4, "group_size": 32}')
    assert_same_matrices(oracle, tmp_path, 1e-7)


EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}


@pytest.mark.parametrize(
    ("family", "changes", "scheme"),
    [
        ("mixtral", {"num_local_experts": 4}, (awq, AWQ)),
        ("qwen3_moe", {"num_experts": 32}, gptq(4, 32, act_order=True)),  # its router too
    ],
)
def test_a_tensor_for_each_expert_is_served_packed(write, tmp_path, family, changes, scheme):
    oracle = write(small(family, **EXPERTS | changes), *scheme)
    assert_served_as(oracle, tmp_path)
    assert_packed_and_close(oracle, tmp_path, 4.75)


def test_quantized_experts_are_streamed_under_a_weight_budget(write, tmp_path):
    model = small("mixtral", num_local_experts=4, num_hidden_layers=3, **EXPERTS)
    write(model, *gptq(4, 32, act_order=True))
    engines = [KVBoost.from_pretrained(tmp_path, weight_budget=x) for x in (None, "750KB")]
    assert engines[1].support.streamed_layers == 3
    assert torch.equal(*(x.generate(PROMPT, 1).first_token_logits for x in engines))


def test_a_multimodal_checkpoint_is_renamed_as_in_transformers(write, tmp_path):
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    decoder = small("gemma3_text", head_dim=32).config
    config = Gemma3Config(text_config=decoder, vision_config=vision | {"num_hidden_layers": 1})
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    oracle = write(model, awq, AWQ, lambda key: "language_model" in key and "layers" in key)
    assert len(assert_same_matrices(oracle, tmp_path, 1e-7)) == 7
    assert_served_as(oracle, tmp_path)


def test_the_transposed_layers_of_gpt2_are_read(write, tmp_path):
    encode, settings = gptq(4, 32)
    oracle = write(small("gpt2"), lambda x: encode(x.T), settings, lambda key: ".h." in key)
    assert_served_as(oracle, tmp_path, strict=False)


def test_quantized_experts_run_on_the_fallback(write, tmp_path):
    sizes = {"num_experts": 4, "shared_expert_intermediate_size": 64, "head_dim": 32}
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    oracle = write(small("qwen3_next", **EXPERTS | sizes | heads | layers), *gptq(4, 32))
    assert_served_as(oracle, tmp_path, strict=False)


def fp8(tile, name="weight_scale"):
    def encode(x):
        height, width = (size or whole for size, whole in zip(tile, x.shape, strict=True))
        scales = functional.max_pool2d(x.abs()[None], (height, width), ceil_mode=True)[0] / 448
        scales *= torch.linspace(1, 3, scales.numel()).view_as(scales)
        spread = scales.repeat_interleave(height, 0).repeat_interleave(width, 1)
        spread = spread[: len(x), : x.shape[1]]
        weight = (x / spread).to(torch.float8_e4m3fn)
        x.copy_(weight.float() * spread)
        scales = scales.squeeze() if scales.numel() == 1 and not any(tile) else scales
        return {"weight": weight, name: scales, "input_scale": torch.ones(())}

    return encode


@pytest.mark.parametrize(
    ("encode", "settings"),
    [
        (fp8((0, 0)), None),
        (fp8((0, 0)), {"quant_method": "fp8", "activation_scheme": "static"}),
        (fp8((1, 0)), {"quant_method": "fbgemm_fp8"}),
        (fp8((128, 128), "weight_scale_inv"), {"quant_method": "fp8"}),
        (fp8((64, 32), "weight_scale_inv"), {"quant_method": "fp8", "weight_block_size": [64, 32]}),
    ],
)
def test_fp8_weights_are_scaled_and_stay_at_8_bits(write, tmp_path, encode, settings):
    oracle = write(small(), encode, settings)
    assert len(assert_same_matrices(oracle, tmp_path, 0.008)) == 7
    assert_packed_and_close(oracle, tmp_path, 8.5)


def write_compressed(path, tokenizer, preset, **changes):
    """Quantize and save a model with compressed-tensors, and return its rounded weights."""
    model = small(intermediate_size=256, tie_word_embeddings=False)
    oracle, scheme = copy.deepcopy(model), preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = arguments = scheme.weights.model_copy(update=changes)
    config = QuantizationConfig(config_groups={"group": scheme}, ignore=["lm_head", "re:.*v_proj"])
    apply_quantization_config(model, config)
    for name, module in model.named_modules():
        if not hasattr(module, "weight_scale"):
            continue
        x, grid = module.weight.data, module.weight_scale.shape
        rows, columns = grid if len(grid) == 2 else (1, 1)
        tiles = x.view(rows, len(x) // rows, columns, -1)
        overall = None
        if hasattr(module, "weight_global_scale"):
            module.weight_global_scale.data = overall = generate_gparam(x.min(), x.max())
        bounds = tiles.amin((1, 3)).view(grid), tiles.amax((1, 3)).view(grid)
        scales, zeros = calculate_qparams(*bounds, arguments, global_scale=overall)
        module.weight_scale.data = scales
        if hasattr(module, "weight_zero_point"):
            module.weight_zero_point.data = zeros
        rounded = fake_quantize(x, scales, zeros, arguments, global_scale=overall)
        oracle.get_submodule(name).weight.copy_(rounded)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(path)
    compressor.update_config(path)
    tokenizer.save_pretrained(path)
    return oracle


@pytest.mark.parametrize(
    ("preset", "changes", "bits"),
    [
        ("W4A16", {}, 4.25),
        ("W4A16_ASYM", {}, 4.5),
        ("W4A16_ASYM", {"num_bits": 3, "group_size": 64}, 3.75),
        ("W8A16", {}, 8.25),
        ("W8A8", {}, 8.25),
        ("W8A8", {"symmetric": False, "zp_dtype": torch.int8}, 8.5),
        ("FP8", {}, 8.5),
        ("FP8_DYNAMIC", {}, 8.5),
        ("FP8_BLOCK", {"block_structure": [64, 64]}, 8.5),
        ("MXFP8", {}, 8.5),
        ("MXFP4A16", {}, 4.25),
        ("NVFP4", {}, 6),
    ],
)
def test_files_of_compressed_tensors_give_its_weights(tmp_path, tokenizer, preset, changes, bits):
    oracle = write_compressed(tmp_path, tokenizer, preset, **changes)
    layers = assert_same_matrices(oracle, tmp_path, 0.008 if "FP8" in preset else 1e-6)
    assert (len(layers), any("v_proj" in name for name in layers)) == (6, False)
    assert_packed_and_close(oracle, tmp_path, bits)


def test_compressed_tensors_with_act_order_scale_each_input_by_its_group(tmp_path, tokenizer):
    oracle = write_compressed(tmp_path, tokenizer, "W4A16", group_size=32)
    groups = torch.randperm(128, generator=torch.Generator().manual_seed(0)) // 32
    change_tensors(tmp_path, {f"{UP}.weight_g_idx": groups.int()})
    scales = load_file(tmp_path / "model.safetensors")[f"{UP}.weight_scale"]
    oracle.get_submodule(UP).weight *= scales[:, groups] / scales.repeat_interleave(32, 1)
    assert_served_as(oracle, tmp_path)


COMPRESSED = {"quant_method": "compressed-tensors", "format": "float-quantized"}
ONLINE = {"config_groups": {"v": {"type": "hadamard", "apply": [{"location": "input"}]}}}
GPTQ = gptq(4, 32)


@pytest.mark.parametrize(
    ("encode", "settings", "tensors", "reason"),
    [
        (GPTQ[0], GPTQ[1] | {"checkpoint_format": "marlin"}, {}, "in the marlin layout"),
        (GPTQ[0], GPTQ[1] | {"desc_act": True}, {"g_idx": None}, "no g_idx"),
        (*GPTQ, {"g_idx": (torch.arange(128) // 32).clamp(max=2)}, "g_idx does not put"),
        (*gptq(4, 8), {}, "not each a multiple of 16"),
        (GPTQ[0], AWQ, {}, "not in AWQ's GEMM layout"),
        (awq, GPTQ[1], {}, "different outputs"),
        (awq, {"quant_method": "hqq"}, {}, "the hqq method"),
        (awq, AWQ, {"pre_quant_scale": torch.ones(128)}, "does not use, such as .*pre_quant"),
        (fp8((1, 0)), None, {"weight_scale": None}, "up_proj.weight of .* is quantized"),
        (fp8((1, 0)), None, {"weight_scale": torch.ones(3)}, "fit no stated grouping"),
        (fp8((1, 0)), COMPRESSED | {"transform_config": ONLINE}, {}, "online transforms"),
        (
            fp8((1, 0)),
            COMPRESSED | {"sparsity_config": {"format": "sparse-24-bitmask"}},
            {},
            "sparse-24-bitmask format",
        ),
    ],
)
def test_what_cannot_be_served_rightly_is_refused(
    write, tmp_path, encode, settings, tensors, reason
):
    write(small(), encode, settings)
    change_tensors(tmp_path, {f"{UP}.{last}": x for last, x in tensors.items()})
    with pytest.raises(ModelError, match=reason):
        load_model(tmp_path, Options())
