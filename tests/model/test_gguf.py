import copy
from importlib.util import find_spec

import gguf
import numpy as np
import pytest
import torch
from transformers import PreTrainedTokenizerFast

from kvboost import KVBoost, ModelError
from kvboost.model.compat import GGUF_VERSION
from kvboost.model.layers.replacements import linears_of
from tests.bounds import assert_logits_within_rounding
from tests.families import check_family, stock
from tests.gguf_files import write_gguf
from tests.model.test_families import ORIGINAL, phi3, scaled
from tests.models import REAL, byte_tokenizer, real_model, text, tiny_model
from tests.tools import needs, needs_transformers

SIZES = {"intermediate_size": 96}
GEMMA = SIZES | {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 40}
GEMMA["attn_implementation"] = "eager"
LINEAR = {"full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6}}
LINEAR["sliding_attention"] = {"rope_type": "default", "rope_theta": 1e4}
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
}
WORDS = byte_tokenizer([("t", "h")])


@pytest.fixture(autouse=True)
def _needs_gguf_support():
    needs_transformers(GGUF_VERSION, "loading a GGUF file")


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
    check_family(oracle, KVBoost.from_pretrained(path, dtype="float32"))
    check_family(oracle, engine := KVBoost.from_pretrained(tmp_path, gguf_file="a.gguf"))
    matrices = [each.matrix for each in linears_of(engine._client.runner._model)]
    bits = {8 * x.weight.nbytes / x.columns / x.inputs for x in matrices}
    assert bits == {{"Q8_0": 8.5, "Q4_0": 4.5}.get(kind, 16)}


@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_agrees_on_the_same_file(tmp_path, name):
    needs("llama-cpp-python", find_spec("llama_cpp"))
    from llama_cpp import Llama

    path, ids = write_gguf(MODELS[name](), WORDS, tmp_path / "a.gguf", "F32"), text(0, 150)
    peer = Llama(
        str(path), n_ctx=256, logits_all=True, verbose=False, n_threads=1, n_threads_batch=1
    )
    peer.eval(ids)
    logits = KVBoost.from_pretrained(path, dtype="float32").generate(ids, 1).first_token_logits
    assert np.abs(logits.numpy() - peer.scores[149]).max() < 0.03 * logits.std()


def test_other_types_are_dequantized_with_a_warning(tmp_path, caplog):
    model = tiny_model(hidden_size=256, intermediate_size=256, head_dim=64)
    engine = KVBoost.from_pretrained(write_gguf(model, WORDS, tmp_path / "a.gguf", "TQ2_0"))
    assert "22 TQ2_0 weights are expanded to 16 bits" in caplog.text
    check_family(as_stored(model, "TQ2_0"), engine)


def test_smollm2_comes_with_its_tokenizer_and_template(tmp_path):
    original = PreTrainedTokenizerFast.from_pretrained(REAL)  # which keeps all of tokenizer.json
    path = write_gguf(real_model(), original, tmp_path / "smol.gguf", pre="smollm")
    engine = KVBoost.from_pretrained(path)
    assert engine.support.fused_layers == 30
    for sample in ("In  1969,\n\n\t 25 men's café 東京 <|im_end|>", " x  = 10**-3\n   7"):
        assert engine.tokenizer.encode(sample) == original.encode(sample)
    chat = [{"role": "user", "content": "What is the capital of France? Be brief."}]
    result, ids = (
        engine.generate(chat, 40),
        original.apply_chat_template(chat, add_generation_prompt=True)["input_ids"],
    )
    assert (result.prompt_tokens, result.finish_reason) == (len(ids), "stop")
    assert "Paris" in result.output_text
    oracle = as_stored(real_model(), "Q8_0")
    assert_logits_within_rounding(result.first_token_logits, oracle, ids)
    # Stock bfloat16 errs several times more than the quantized kernels, so a ceiling is tighter.
    assert (result.first_token_logits - stock(oracle, ids)[-1]).abs().max() < 0.5


def test_a_tokenizer_follows_llama_cpps_defaults_or_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(gguf.GGUFWriter, "add_add_bos_token", lambda *_: None)
    model, words = tiny_model(**SIZES, vocab_size=259), byte_tokenizer([("t", "h")])
    words.add_special_tokens({"additional_special_tokens": ["<|eot_id|>"]})
    engine = KVBoost.from_pretrained(write_gguf(model, words, tmp_path / "a.gguf", pre="llama-bpe"))
    assert engine.tokenizer.encode("other") == words.encode("other")
    assert engine.generate("a", logit_bias={258: 100}).token_ids == [258]
    with pytest.raises(ModelError, match="splits text as 'deepseek-coder'"):
        KVBoost.from_pretrained(write_gguf(model, words, tmp_path / "b.gguf", pre="deepseek-coder"))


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
    model = tiny_model("starcoder2", **SIZES, sliding_window=None)
    engine = KVBoost.from_pretrained(write_gguf(model, WORDS, tmp_path / "a.gguf"))
    assert "a 'starcoder2' GGUF file is expanded" in caplog.text
    check_family(as_stored(model, "Q8_0"), engine)


def test_a_sentencepiece_tokenizer_splits_as_llama_cpp_does(tmp_path, monkeypatch):
    needs("llama-cpp-python", find_spec("llama_cpp"))
    from llama_cpp import Llama

    pieces = ["▁", *"theid", "▁t", "he", "▁the", "id", "▁tid", "▁tide"]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(256)), *pieces]

    def add(writer, *_):
        writer.add_tokenizer_model("llama")
        writer.add_token_list(tokens)
        writer.add_token_scores([-float(n) for n in range(len(tokens))])
        writer.add_token_types([2, 3, 3] + [6] * 256 + [1] * len(pieces))
        writer.add_unk_token_id(0), writer.add_bos_token_id(1), writer.add_eos_token_id(2)

    monkeypatch.setattr("tests.gguf_files._add_tokenizer", add)
    path = write_gguf(tiny_model(**SIZES, vocab_size=len(tokens)), None, tmp_path / "a.gguf")
    ours, peer = (
        KVBoost.from_pretrained(path).tokenizer,
        Llama(str(path), vocab_only=True, verbose=False),
    )
    for sample in ("the tide", "hid the\né tide"):
        assert ours.encode(sample) == peer.tokenize(sample.encode())
        assert ours.decode(ours.encode(sample), skip_special_tokens=True) == sample
