import copy
import os
from shutil import copyfile
from statistics import median

import gguf
import pytest
import torch
from transformers import PreTrainedTokenizerFast

from kvboost import KVBoost, ModelError
from kvboost.kernels.formats import GGUF_TYPES
from kvboost.model import load_model
from kvboost.model.compat import GGUF_VERSION
from kvboost.model.layers.replacements import linears_of
from kvboost.model.loaders.gguf_config import config_of
from kvboost.model.loaders.gguf_header import read_header
from kvboost.model.loaders.gguf_weights import GgufBlocks
from kvboost.options import Options
from tests.bounds import assert_logits_within_rounding
from tests.families import check_family, stock
from tests.gguf_files import llama_cpp_logits, quantize, rewrite, write_gguf
from tests.model.test_families import ORIGINAL, phi3, scaled
from tests.models import REAL, byte_tokenizer, real_model, text, tiny_model
from tests.tools import needs_transformers

SIZES = {"intermediate_size": 96}
GEMMA = SIZES | {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 40}
GEMMA["attn_implementation"] = "eager"
LINEAR = {"full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6}}
LINEAR["sliding_attention"] = {"rope_type": "default", "rope_theta": 1e4}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 2.0}
GRANITE["attention_multiplier"] = 0.125
MISTRAL = ORIGINAL | {"beta_fast": 8.0, "mscale": 1.0, "mscale_all_dim": 1.0}
MISTRAL["llama_4_scaling_beta"] = 0.5
MODELS = {
    "llama": lambda: tiny_model(**SIZES),
    "llama3": lambda: tiny_model(
        **SIZES,
        tie_word_embeddings=False,
        **scaled("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL),
    ),
    "qwen2": lambda: tiny_model(
        "qwen2", **SIZES, use_sliding_window=False, **scaled("yarn", **ORIGINAL)
    ),
    "qwen3": lambda: tiny_model("qwen3", **SIZES, head_dim=32),
    "gemma2": lambda: tiny_model("gemma2", **GEMMA, attn_logit_softcapping=2.0),
    "gemma3": lambda: tiny_model(
        "gemma3_text", **GEMMA, num_hidden_layers=6, rope_parameters=LINEAR
    ),
    "phi3": lambda: phi3(100, **SIZES),
    "smollm3": lambda: tiny_model("smollm3", **SIZES, num_hidden_layers=4),
    "granite": lambda: tiny_model("granite", **SIZES, **GRANITE),
    "olmo2": lambda: tiny_model("olmo2", **SIZES),
    "mistral3": lambda: tiny_model("ministral3", **SIZES, head_dim=32, **scaled("yarn", **MISTRAL)),
}
# K-quants need rows of a multiple of 256 weights.
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "head_dim": 64}
ROUTED = WIDE | {"num_experts_per_tok": 2}
QWEN = ROUTED | {"num_experts": 4, "moe_intermediate_size": 256}
GPT_OSS = ROUTED | {"num_local_experts": 4, "sliding_window": 40}
GPT_OSS |= scaled("yarn", truncate=True, **ORIGINAL)  # as llama.cpp always does
MIXTURES = {
    "mixtral": (ROUTED | {"num_local_experts": 4}, "Q4_K_M"),
    "qwen2_moe": (QWEN | {"shared_expert_intermediate_size": 512}, "Q5_K_M"),
    "qwen3_moe": (QWEN | {"norm_topk_prob": True}, "Q4_K_M"),
    "gpt_oss": (GPT_OSS, "MXFP4_MOE"),
}
CHAT = [{"role": "user", "content": "What is the capital of France? Be brief."}]
WORDS = byte_tokenizer([("t", "h")])
# Past its original context, Ministral 3 scales queries by position, so its text cannot be moved.
AS_FLOAT32 = {"dtype": "float32", "strict": False}


def as_stored(model, kind):
    model, kind = copy.deepcopy(model), gguf.GGMLQuantizationType[kind]
    for x in model.parameters():
        if x.ndim == 2:
            x.data = torch.from_numpy(
                gguf.dequantize(gguf.quantize(x.detach().numpy(), kind), kind)
            )
    return model


@pytest.mark.parametrize(
    ("name", "kind"),
    [*((x, "Q8_0") for x in MODELS), ("llama", "Q4_0"), ("llama", "F16"), ("llama", "BF16")],
)
def test_a_file_matches_its_dequantized_weights_in_the_stock_model(tmp_path, name, kind):
    model = MODELS[name]()
    path, oracle = write_gguf(model, WORDS, tmp_path / "a.gguf", kind), as_stored(model, kind)
    check_family(oracle, KVBoost.from_pretrained(path, **AS_FLOAT32))
    check_family(
        oracle,
        engine := KVBoost.from_pretrained(tmp_path, gguf_file="a.gguf", strict=name != "mistral3"),
    )
    matrices = [each.matrix for each in linears_of(engine._client.runner._model)]
    bits = {8 * x.weight.nbytes / x.columns / x.inputs for x in matrices}
    assert bits == {{"Q8_0": 8.5, "Q4_0": 4.5}.get(kind, 16)}


def write_float32(folder, name):
    return write_gguf(MODELS[name](), WORDS, folder / "a.gguf", "F32")


def assert_as_llama_cpp(path):
    ids = text(0, 150)
    logits = KVBoost.from_pretrained(path, **AS_FLOAT32).generate(ids, 1).first_token_logits
    assert (logits - llama_cpp_logits(path, ids)[-1]).abs().max() < 0.03 * logits.std()


@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_agrees_on_the_same_file(tmp_path, name):
    assert_as_llama_cpp(write_float32(tmp_path, name))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("gemma2", {"attention.sliding_window": None}),
        ("gemma2", {"attention.sliding_window_pattern": [False, True, True]}),
        ("gemma2", {"attention.sliding_window_pattern": 0}),
        ("gemma3", {"attention.sliding_window": None}),
        ("gemma3", {"attention.sliding_window_pattern": 2}),
    ],
    ids=str,
)
def test_the_layers_with_a_sliding_window_are_those_of_llama_cpp(tmp_path, name, settings):
    assert_as_llama_cpp(rewrite(write_float32(tmp_path, name), settings))


@pytest.mark.parametrize("name", ["llama", "qwen2"])  # with permuted rows, and with biases
def test_a_fused_qkv_tensor_is_split(tmp_path, name):
    assert_as_llama_cpp(rewrite(write_float32(tmp_path, name), fuse_qkv=True))


@pytest.mark.parametrize(
    ("name", "settings", "reason"),
    [
        ("llama", {"attention.causal": False}, "attends in both directions"),
        ("llama", {".prism.hadamard.version": 1}, "Hadamard transform"),
        ("llama", {"rope.scaling.attn_factor": 1.2}, "RoPE scaling .*attn_factor"),
        ("gemma2", {"rope.freq_base_swa": 500.0}, "layers differ in RoPE base"),
    ],
)
def test_a_setting_that_would_change_the_logits_is_not_ignored(tmp_path, name, settings, reason):
    with pytest.raises(ModelError, match=reason):
        KVBoost.from_pretrained(rewrite(write_float32(tmp_path, name), settings))


def test_a_file_with_two_tensors_of_one_name_is_refused(tmp_path):
    path = write_float32(tmp_path, "llama")
    path.write_bytes(path.read_bytes().replace(b"blk.1.attn_q.", b"blk.0.attn_q."))
    with pytest.raises(ModelError, match=r"two tensors named 'blk\.0\.attn_q\.weight'"):
        read_header(path)


def write_wide(folder, family="llama", **settings):
    """Write a float32 file, with weights so small that the layers do not amplify rounding."""
    model = tiny_model(family, **settings)
    for name, x in model.named_parameters():
        x.mul_(0.25 if x.ndim > 1 and "embed" not in name else 1)
    return write_gguf(model, WORDS, folder / "wide.gguf", "F32")


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return write_wide(tmp_path_factory.mktemp("wide"), **WIDE, tie_word_embeddings=False)


def check_with_llama_cpp(path):
    """Return the engine. Both programs round activations to 8 bits, each in its own way."""
    engine, ids = KVBoost.from_pretrained(path), text(0, 60)
    expected = llama_cpp_logits(path, ids)
    errors = [
        (engine.generate(ids[:n], 1).first_token_logits - expected[n - 1]).abs().mean()
        for n in (1, 30, 45, 59, 60)
    ]
    assert median(errors) < 0.04 * expected.std()  # a median, as rounding may change an expert
    return engine


def bits_per_weight(module):
    return {
        8 * x.matrix.weight.nbytes / x.matrix.columns / x.matrix.inputs for x in linears_of(module)
    }


def check_decoding(path):
    """Check each packed matrix against the `gguf` package, and return their types."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, WIDE["num_hidden_layers"])
    stored = {x.name: x for x in gguf.GGUFReader(path).tensors if len(x.shape) > 1}
    kinds = {x.tensor_type.name for x in stored.values()}
    for name, module in load_model(path, Options()).named_modules():
        if isinstance(module, GgufBlocks):
            tensor = stored.pop(names.get_name(name) + ".weight")
            expected = torch.from_numpy(gguf.dequantize(tensor.data, tensor.tensor_type))
            if name.endswith(("q_proj", "k_proj")):
                pairs = expected.view(-1, WIDE["head_dim"], 256)
                expected = torch.cat([pairs[:, ::2], pairs[:, 1::2]], 1).flatten(0, 1)
            for rows in (slice(0, len(expected)), slice(40, 90)):
                assert torch.equal(module.quantized(rows).dequantize(), expected[rows]), name
    assert not stored
    return kinds


# MXFP4 is written only for experts and on request, so that file has it as its embeddings.
MIXES = {x: x for x in GGUF_TYPES} | {"MXFP4": "Q8_0"}
MIXES |= {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}


@pytest.mark.parametrize("kind", GGUF_TYPES)
def test_what_llama_cpp_quantized_stays_packed_and_decodes_exactly(wide, kind, caplog):
    number = gguf.GGMLQuantizationType[kind]
    path = quantize(wide, MIXES[kind], token_embedding_type=number, output_tensor_type=number)
    assert kind in check_decoding(path)
    assert max(bits_per_weight(check_with_llama_cpp(path)._client.runner._model)) <= 8.5
    assert "expanded" not in caplog.text


@pytest.mark.parametrize("family", MIXTURES)
def test_experts_stay_packed_and_agree_with_llama_cpp(tmp_path, family):
    settings, mix = MIXTURES[family]
    engine = check_with_llama_cpp(quantize(write_wide(tmp_path, family, **settings), mix))
    experts = engine._client.runner._model.model.layers[0].mlp.experts
    assert max(bits_per_weight(experts)) < 7


@pytest.mark.parametrize("family", MIXTURES)
def test_experts_match_the_stock_model(tmp_path, family):
    model = tiny_model(family, **MIXTURES[family][0] | {"hidden_size": 64, "head_dim": 16})
    if family == "gpt_oss":  # its file need not record that YaRN's ramp is not rounded
        model = tiny_model(
            family, **GPT_OSS | {"hidden_size": 64} | scaled("yarn", truncate=False, **ORIGINAL)
        )
    path, ids = write_gguf(model, WORDS, tmp_path / "a.gguf", "BF16"), text(0, 150)
    logits = KVBoost.from_pretrained(path, **AS_FLOAT32).generate(ids, 1).first_token_logits
    assert (logits - stock(model, ids)[-1]).abs().max() < 3e-3 * logits.std()


def test_rare_types_are_expanded_with_one_warning_that_gives_the_memory(wide, caplog):
    check_with_llama_cpp(
        quantize(wide, "IQ3_S", token_embedding_type=gguf.GGMLQuantizationType.TQ2_0)
    )
    (warning,) = (x.message for x in caplog.records if "expanded" in x.message)
    assert "the IQ3_S, TQ2_0 weights" in warning
    assert "take 1.7 MB in place of 0.4 MB" in warning


@pytest.mark.parametrize(("kind", "stays_packed"), [("Q4_K_M", False), ("Q8_0", True)])
def test_pytorchs_kernels_expand_what_they_would_decode_slowly(wide, caplog, kind, stays_packed):
    engine = KVBoost.from_pretrained(quantize(wide, kind), dtype="float32")
    matrices = [x.matrix for x in linears_of(engine._client.runner._model)]
    assert {x.quant_format is not None for x in matrices} == {stays_packed}
    assert ("expanded to floats, which take 3.7 MB" in caplog.text) != stays_packed


def test_a_size_may_be_given_for_each_layer_if_it_is_the_same(tmp_path):
    header = read_header(write_gguf(MODELS["granite"](), WORDS, tmp_path / "a.gguf"))
    shapes, key = {name: x.shape for name, x in header.tensors.items()}, "attention.head_count_kv"
    alike, unlike = (header.metadata | {f"granite.{key}": [2, 2, n]} for n in (2, 0))
    assert config_of(alike, shapes, None).num_key_value_heads == 2
    with pytest.raises(ModelError, match=f"layers differ in {key}"):
        config_of(unlike, shapes, None)


def test_loading_copies_no_quantized_weight(tmp_path):
    path = write_gguf(MODELS["llama"](), WORDS, tmp_path / "a.gguf")
    blocks = [x.blocks for x in load_model(path, Options()).modules() if isinstance(x, GgufBlocks)]
    starts = [x.data_ptr() for x in blocks]
    assert len(blocks) == 23
    assert max(starts) - min(starts) < path.stat().st_size


def write_parts(folder, name="a.gguf", model=None, tensors_per_part=12):
    folder.mkdir(exist_ok=True)
    write_gguf(model or MODELS["llama"](), WORDS, folder / name, tensors_per_part=tensors_per_part)
    return sorted(folder.iterdir())


def test_a_split_model_loads_by_the_name_of_any_part(tmp_path):
    parts, ids = write_parts(tmp_path), text(0, 20)
    assert parts[2].name == "a-00003-of-00003.gguf"
    whole = write_gguf(MODELS["llama"](), WORDS, tmp_path / "whole.gguf")
    expected = KVBoost.from_pretrained(whole).generate(ids, 1).first_token_logits
    for name in (parts[0], parts[2], f"{tmp_path}:a"):
        assert torch.equal(
            KVBoost.from_pretrained(name).generate(ids, 1).first_token_logits, expected
        )


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda parts, _: parts[1].unlink(), "a-00002-of-00003.gguf is missing; put all 3 parts"),
        (lambda parts, _: copyfile(parts[2], parts[1]), "00002-of-00003.gguf is not part 2"),
        (lambda parts, other: copyfile(other, parts[1]), "00002-of-00003.gguf is not part 2"),
        (lambda parts, _: os.truncate(parts[2], 2000), "00003-of-00003.gguf is truncated"),
    ],
)
def test_a_missing_or_mismatched_part_is_refused(tmp_path, damage, reason):
    other = write_parts(tmp_path / "other", model=MODELS["llama3"]())[1]
    damage(parts := write_parts(tmp_path / "model"), other)
    with pytest.raises(ModelError, match=reason):
        KVBoost.from_pretrained(parts[0])


def test_a_renamed_part_is_refused(tmp_path):
    renamed = write_parts(tmp_path)[1].rename(tmp_path / "b.gguf")
    with pytest.raises(ModelError, match=r"one of 3 parts.*-00001-of-00003\.gguf"):
        KVBoost.from_pretrained(renamed)


@pytest.fixture(scope="module")
def smollm2(tmp_path_factory):
    """A Q8_0 file, the original tokenizer, the stock model with those weights, and a prompt."""
    original = PreTrainedTokenizerFast.from_pretrained(REAL)  # which keeps all of tokenizer.json
    path = tmp_path_factory.mktemp("smollm2") / "a.gguf"
    write_gguf(real_model(), original, path, pre="smollm")
    ids = original.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    return path, original, as_stored(real_model(), "Q8_0"), ids


def test_smollm2_comes_with_its_tokenizer_and_template(smollm2):
    path, original, oracle, ids = smollm2
    engine = KVBoost.from_pretrained(path)
    assert engine.support.fused_layers == 30
    for sample in ("In  1969,\n\n\t 25 men's café 東京 <|im_end|>", " x  = 10**-3\n   7"):
        assert engine.tokenizer.encode(sample) == original.encode(sample)
    result = engine.generate(CHAT, 40)
    assert (result.prompt_tokens, result.finish_reason) == (len(ids), "stop")
    assert "Paris" in result.output_text
    assert_logits_within_rounding(result.first_token_logits, oracle, ids, int8=True)
    # With activations in 8 bits, llama.cpp errs by about 1 here, which is a tighter ceiling.
    assert (result.first_token_logits - stock(oracle, ids)[-1]).abs().max() < 1


def test_smollm2_errs_about_as_much_as_in_llama_cpp(smollm2):
    """Each position's error is a draw of rounding noise, so those of the last 8 are averaged."""
    path, _, oracle, ids = smollm2
    theirs, expected = llama_cpp_logits(path, ids)[-8:], stock(oracle, ids)[-8:]
    engine, ends = KVBoost.from_pretrained(path), range(len(ids) - 7, len(ids) + 1)
    ours = torch.stack([engine.generate(ids[:end], 1).first_token_logits for end in ends])
    error, peer_error = ((x - expected).abs().amax(1).mean() for x in (ours, theirs))
    assert error < 1.25 * peer_error


def test_a_tokenizer_follows_llama_cpps_defaults_or_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(gguf.GGUFWriter, "add_add_bos_token", lambda *_: None)
    model, words = tiny_model(**SIZES, vocab_size=259), byte_tokenizer([("t", "h")])
    words.add_special_tokens({"additional_special_tokens": ["<|eot_id|>"]})
    engine = KVBoost.from_pretrained(write_gguf(model, words, tmp_path / "a.gguf", pre="llama-bpe"))
    assert engine.tokenizer.encode("other") == words.encode("other")
    assert engine.generate("a", logit_bias={258: 100}).token_ids == [258]
    with pytest.raises(ModelError, match="splits text as 'superbpe'"):
        KVBoost.from_pretrained(write_gguf(model, words, tmp_path / "b.gguf", pre="superbpe"))


@pytest.mark.parametrize("kept", [0, 3, 30, 2000, 20_000, -40])
def test_a_truncated_file_is_refused(tmp_path, kept):
    path = write_gguf(MODELS["llama"](), WORDS, tmp_path / "a.gguf")
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ModelError, match=r"a\.gguf is truncated"):
        KVBoost.from_pretrained(path)


def test_a_file_with_unknown_or_missing_weights_is_refused(tmp_path):
    more, fewer = tiny_model(**SIZES, mlp_bias=True), MODELS["llama"]()
    del fewer.model.norm.weight
    for model, reason in ((more, "not supported, such as blk.0.ffn_down.bias"), (fewer, "lacks")):
        with pytest.raises(ModelError, match=reason):
            KVBoost.from_pretrained(write_gguf(model, WORDS, tmp_path / "a.gguf"))
    with pytest.raises(ModelError, match="there is no file"):
        KVBoost.from_pretrained(tmp_path / "b.gguf")


def test_another_architecture_is_loaded_by_transformers_with_a_warning(tmp_path, caplog):
    needs_transformers(GGUF_VERSION, "loading this GGUF file")
    model = tiny_model("starcoder2", **SIZES, sliding_window=None)
    engine = KVBoost.from_pretrained(write_gguf(model, WORDS, tmp_path / "a.gguf"))
    assert (
        "a 'starcoder2' GGUF file is expanded to 16 bits at load, and takes 0.2 MB" in caplog.text
    )
    check_family(as_stored(model, "Q8_0"), engine)
