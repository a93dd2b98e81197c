"""Small vocabularies of each kind, with llama.cpp as the oracle."""

import json
import random
from functools import cache

import gguf
import pytest
from tokenizers import pre_tokenizers
from transformers import PreTrainedTokenizerFast

from kvboost import KVBoost, ModelError
from kvboost.model.loaders.gguf_header import read_header
from kvboost.model.loaders.gguf_patterns import PATTERNS
from kvboost.model.loaders.gguf_tokenizer import BAR, SPACE, end_tokens, tokenizer_of
from tests.gguf_files import finish, llama_cpp_end_tokens, open_in_llama_cpp
from tests.models import tiny_model

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, BYTE = 1, 2, 3, 4, 6
DEEPSEEK = [f"<{BAR}User{BAR}>", f"<{BAR}end{SPACE}of{SPACE}sentence{BAR}>"]
ATOMS = [
    *(
        " ",
        "  ",
        "   ",
        "\n",
        "\r\n",
        "\t",
        "\N{NO-BREAK SPACE}",
        "the",
        "The",
        "TIDE",
        "'s",
        "'LL",
    ),
    *("1", "12345", ".", "!?", "/", "$", "`", "(", "é", "É", "e\N{COMBINING ACUTE ACCENT}", "東京"),
    *("の", "。", "한", "½", "😀"),
]


def samples(atoms, count=150):
    chance = random.Random(0)
    return [*atoms, *("".join(chance.choices(atoms, k=6)) for _ in range(count))]


def write_vocabulary(path, kind, tokens, name="test", **settings):
    """Write a file without weights. `tokens` maps each token to its type."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_name(name)
    for key, value in ({"model": kind, "tokens": [*tokens]} | settings).items():
        add = {list: "array", str: "string", bool: "bool", int: "uint32"}[type(value)]
        getattr(writer, f"add_{add}")(f"tokenizer.ggml.{key}", value)
    writer.add_token_types([*tokens.values()])
    finish(writer)
    return path


def check_ids(path, texts):
    ours = tokenizer_of(read_header(path).metadata, str(path))
    peer = open_in_llama_cpp(path, vocab_only=True)
    assert len(ours) == peer.n_vocab()
    for sample in texts:
        assert ours.encode(sample) == peer.tokenize(sample.encode(), special=True), ascii(sample)
    return ours


@cache
def byte_level():
    """Return tokens, and merges for any two bytes in the samples, so that every cut shows."""
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str
    seen = sorted(set(spell("".join(ATOMS))[0][0]))
    pairs = [(a, b) for a in seen for b in seen]
    random.Random(0).shuffle(pairs)
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, pairs), "the"]
    return dict.fromkeys(tokens, NORMAL), [" ".join(pair) for pair in pairs]


def write_byte_level(path, pre, added, **settings):
    tokens, merges = byte_level()
    tokens = {"<s>": CONTROL} | tokens | added
    settings = {"pre": pre, "merges": merges, "bos_token_id": 0, "eos_token_id": 0} | settings
    return write_vocabulary(path, "gpt2", tokens, **settings)


@pytest.mark.parametrize("pre", PATTERNS)
def test_text_is_split_as_llama_cpp_splits_it(tmp_path, pre):
    long = "".join(samples(ATOMS))  # in one piece, as llama.cpp compiles its patterns for each
    check_ids(write_byte_level(tmp_path / "a.gguf", pre, {}), ["the", "the  \t", long])


def test_added_tokens_are_matched_whole_and_no_others(tmp_path):
    added = dict.fromkeys(DEEPSEEK, CONTROL) | {"<think>": USER_DEFINED, "  ": USER_DEFINED}
    added |= dict.fromkeys(["<|im_end|>", "</s>", "<|fim_prefix|>", "<b>"], NORMAL)
    path = write_byte_level(tmp_path / "a.gguf", "llama-bpe", added)
    ours = check_ids(path, samples([*added, "<|endoftext|>", " ", "the", "\n"]))
    ids = ours.encode(f"{DEEPSEEK[0]}é<think>  </s><|im_end|>")
    assert ours.decode(ids, skip_special_tokens=True) == "é<think>  </s>"
    assert ours.decode(ids[:2]) == "<s>" + DEEPSEEK[0]


@pytest.mark.parametrize(
    ("added", "ends"),
    [
        ([*DEEPSEEK, "<|end|>"], ["<|end|>", DEEPSEEK[1]]),
        (["<|end|>", "<|return|>", "<|call|>"], ["<|return|>", "<|call|>"]),
    ],
)
def test_a_reply_ends_at_any_end_of_turn(tmp_path, added, ends):
    path = write_byte_level(tmp_path / "a.gguf", "gpt-4o", dict.fromkeys(added, CONTROL))
    ours = tokenizer_of(metadata := read_header(path).metadata, "a")
    assert ours.convert_ids_to_tokens(end_tokens(metadata, ours)) == ["<s>", *ends]


@pytest.mark.parametrize("settings", [{}, {"fim_pad_token_id": 70}], ids=str)
def test_filling_a_gap_in_code_ends_where_llama_cpp_ends_it(tmp_path, settings):
    markers = "<|fim_prefix|>", "<|fim_middle|>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"
    added = dict.fromkeys(markers, CONTROL)
    path = write_byte_level(tmp_path / "a.gguf", "qwen2", added, **settings)
    ours = tokenizer_of(metadata := read_header(path).metadata, "a")
    assert set(end_tokens(metadata, ours)) == llama_cpp_end_tokens(path)


def test_merges_of_tokens_that_the_vocabulary_lacks_are_ignored(tmp_path):
    merges = ["x yz", *byte_level()[1]]
    check_ids(write_byte_level(tmp_path / "a.gguf", "qwen2", {}, merges=merges), ["xyz the"])


def sentencepiece():
    pieces = f"{SPACE}t he {SPACE}the id {SPACE}tid {SPACE}tide th ide {SPACE} t h e i d".split()
    spaces = [SPACE * n for n in (2, 4, 3, 5)]
    tokens = {"<unk>": UNKNOWN, "<s>": CONTROL, "</s>": CONTROL, "<|endoftext|>": CONTROL}
    tokens |= {"<|user|>": CONTROL, "<b>": USER_DEFINED}
    tokens |= {f"<0x{n:02X}>": BYTE for n in range(256)} | dict.fromkeys(pieces + spaces, NORMAL)
    return tokens, [-1e9 if x in spaces else -float(n) for n, x in enumerate(tokens)]


@pytest.mark.parametrize(
    "settings",
    [{}, {"add_space_prefix": False}, {"name": "Phi-3 Mini"}, {"add_bos_token": False}],
    ids=str,
)
def test_sentencepiece_gives_llama_cpps_ids(tmp_path, settings):
    tokens, scores = sentencepiece()
    path = write_vocabulary(tmp_path / "a.gguf", "llama", tokens, scores=scores, **settings)
    atoms = [*list(tokens)[:6], " ", "  ", " " * 7, "\n", "the", "tide", "hid", "é"]
    ours = check_ids(path, samples(atoms))
    for sample in ("the tide", "  hid the\né tide "):
        assert ours.decode(ours.encode(sample), skip_special_tokens=True) == sample


def test_an_engine_escapes_control_tokens_and_follows_a_grammar_with_sentencepiece(tmp_path):
    tokens, scores = sentencepiece()
    tokens |= dict.fromkeys(["<", "s", ">", "<s"], NORMAL)  # from which merges could make "<s>"
    path = write_vocabulary(tmp_path / "a.gguf", "llama", tokens, scores=scores + [-1.0] * 4)
    template = {"tokenizer.chat_template": "<|user|>{{ messages[0].content }}"}
    ours = tokenizer_of(read_header(path).metadata | template, "a")
    engine = KVBoost(tiny_model(vocab_size=len(ours), bos_token_id=1, eos_token_id=2), ours)
    result = engine.generate(
        [{"role": "user", "content": "<s>"}], 30, json_schema={"const": "é the"}
    )
    assert result.prompt_tokens == len(["<|user|>", SPACE, "<s", ">"])
    assert json.loads(result.output_text) == "é the"


def test_gemma_4_gives_llama_cpps_ids(tmp_path):
    tokens = sentencepiece()[0] | dict.fromkeys(["\n", "\n\n", "e\n"], NORMAL)
    merges = ["h e", f"{SPACE} t", f"{SPACE}t he", f"{SPACE} {SPACE}", "e \n", "\n \n"]
    settings = {"merges": merges, "bos_token_id": 1, "eos_token_id": 2, "add_bos_token": False}
    path = write_vocabulary(tmp_path / "a.gguf", "gemma4", tokens, **settings)
    check_ids(path, samples(["<|user|>", " ", "\n", "the", "tide", "é"]))


def test_the_tokenizer_can_be_saved_with_its_templates(tmp_path):
    metadata = read_header(write_byte_level(tmp_path / "a.gguf", "llama-bpe", {})).metadata
    metadata |= {"tokenizer.chat_template": "plain", "tokenizer.chat_template.tool_use": "tools"}
    (ours := tokenizer_of(metadata, "a")).save_pretrained(tmp_path)
    for each in (ours, PreTrainedTokenizerFast.from_pretrained(tmp_path)):
        assert each.encode("the<s>") == [0, len(ours) - 1, 0]
        assert [each.get_chat_template(tools=x) for x in (None, [{}])] == ["plain", "tools"]


@pytest.mark.parametrize(("kind", "reason"), [("rwkv", "a 'rwkv' tokenizer"), ("none", "no vocab")])
def test_another_kind_of_tokenizer_is_refused(kind, reason):
    tokens = {} if kind == "none" else {"tokenizer.ggml.tokens": ["a"]}
    with pytest.raises(ModelError, match=reason):
        tokenizer_of({"tokenizer.ggml.model": kind} | tokens, "a.gguf")
