"""Builds the tokenizer of a GGUF file, which gives the ids that llama.cpp gives."""

import logging
from collections.abc import Mapping
from enum import IntEnum
from typing import Any

import numpy as np
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerFast

from kvboost.errors import ModelError
from kvboost.model.loaders.gguf_patterns import ADDS_BOS, IGNORES_MERGES, PATTERNS

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # how SentencePiece writes a space
BAR = "\N{FULLWIDTH VERTICAL LINE}"
NAMED = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}  # as the file calls them
BASE = 0x9E3779B97F4A7C15  # of a polynomial hash; it is odd, so it has an inverse
SENTENCEPIECE_IDS = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}

# Converters often mislabel these, so llama.cpp knows them by their text. They end a reply.
ENDS = (
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>", "<|endoftext|>"),
    *("<|end_of_text|>", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|ifm|im_end|>"),
    *("<end_of_turn>", "<end_of_utterance>", "<eos>", "<turn|>", "<|tool_response>", "<EOT>"),
    *("_<EOT>", "[EOT]", "[EOS]", "[e~[", f"<{BAR}end{SPACE}of{SPACE}sentence{BAR}>"),
)
# It also matches these whole, even where they are labelled as ordinary text.
MARKERS = ("</s>", "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>")
INFILL_MARKERS = {  # unless the file gives that marker's id
    "fim_pre": f"<|fim_prefix|> <fim-prefix> <fim_prefix> <{BAR}fim{SPACE}begin{BAR}> <PRE> "
    f"{SPACE}<PRE> <|code_prefix|> <|prefix|>",
    "fim_suf": f"<|fim_suffix|> <fim-suffix> <fim_suffix> <{BAR}fim{SPACE}hole{BAR}> <SUF> "
    f"{SPACE}<SUF> <|code_suffix|> <|suffix|>",
    "fim_mid": f"<|fim_middle|> <fim-middle> <fim_middle> <{BAR}fim{SPACE}end{BAR}> <MID> "
    f"{SPACE}<MID> <|code_middle|> <|middle|>",
    "fim_pad": "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]",
    "fim_rep": "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    "fim_sep": "<|file_sep|>",
}
INFILL_ENDS = "fim_pad", "fim_rep", "fim_sep"  # a code model writes these when a gap is filled

log = logging.getLogger("kvboost")


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4


def tokenizer_of(metadata: Mapping[str, Any], source: str) -> Any:
    """Return the tokenizer that a file's metadata describes. `source` names the file."""
    settings = _settings(metadata)
    kind, pattern = settings.get("model"), settings.get("pre") or "default"
    if kind not in ("gpt2", "llama", "gemma4"):
        problem = "no vocabulary" if "tokens" not in settings else f"a {kind!a} tokenizer"
        raise ModelError(f"{source} has {problem}; only BPE and SentencePiece are supported")
    if kind == "gpt2" and pattern not in PATTERNS:
        raise ModelError(
            f"the tokenizer of {source} splits text as {pattern!a}, which is not supported"
        )
    if kind == "gpt2" and not settings.get("pre"):
        log.warning(
            "%s does not say how to split text, so quality may drop; convert it again", source
        )
    tokens = [token or f"[EMPTY_{n}]" for n, token in enumerate(settings["tokens"])]
    vocabulary = dict(zip(tokens, range(len(tokens)), strict=True))
    added = _added_tokens(settings, tokens, vocabulary)
    if any(name in metadata.get("general.name", "").lower() for name in ("phi-3", "phi3")):
        unstripped = "<unk>", "<s>", "<|endoftext|>"  # the others swallow the whitespace after them
        added = [
            AddedToken(
                x.content, rstrip=x.content not in unstripped, normalized=False, special=x.special
            )
            for x in added
        ]

    # `transformers` copies a backend by way of JSON, so it gets an empty one that is filled later.
    tokenizer: Any = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(BPE()), chat_template=_chat_template(metadata)
    )
    backend = tokenizer.backend_tokenizer
    if kind == "gpt2":
        _make_byte_level(backend, settings, vocabulary, pattern)
    else:
        _make_sentencepiece(backend, settings, vocabulary, {x.content for x in added if x.special})
    backend.add_tokens(added)
    for name, key in NAMED.items():
        if (number := settings.get(f"{key}_token_id", -1)) in range(len(tokens)):
            setattr(tokenizer, f"{name}_token", tokens[number])
    adds_bos = settings.get("add_bos_token", kind == "llama" or pattern in ADDS_BOS)
    tokenizer.add_bos_token = adds_bos or kind == "gemma4"  # whose early files wrongly say no
    tokenizer.add_eos_token = settings.get("add_eos_token", False)
    return tokenizer


def end_tokens(metadata: Mapping[str, Any], tokenizer: Any) -> list[int]:
    """Return the ids that end a reply. A file names one EOS token, but chat models have several."""
    settings, added = _settings(metadata), tokenizer.added_tokens_decoder.items()
    special = {x.content: n for n, x in added if x.special}
    if {"<|return|>", "<|call|>"} <= special.keys() or {"<|calls|>", "<|flush|>"} <= special.keys():
        special.pop("<|end|>", None)  # in these formats it ends one message of a reply
    ids = {x.content: n for n, x in added}
    unnamed = {key: ids[x] for key, x in _infill_markers(settings, ids).items()}
    named = (settings.get(f"{x}_token_id", unnamed.get(x)) for x in ("eot", "eom", *INFILL_ENDS))
    ends = tokenizer.eos_token_id, *named, *map(special.get, (*ENDS, "</s>"))
    return [x for x in dict.fromkeys(ends) if x is not None]


def _settings(metadata: Mapping[str, Any]) -> dict[str, Any]:
    prefix = "tokenizer.ggml."
    given = {key.removeprefix(prefix): x for key, x in metadata.items() if key.startswith(prefix)}
    return SENTENCEPIECE_IDS | given if given.get("model") == "llama" else given


def _chat_template(metadata: Mapping[str, Any]) -> str | dict[str, str] | None:
    """Return the chat template, or all of them by name if the file has several."""
    key = "tokenizer.chat_template"
    named = {x.removeprefix(f"{key}."): metadata[x] for x in metadata if x.startswith(f"{key}.")}
    return named | {"default": metadata[key]} if named and key in metadata else metadata.get(key)


def _added_tokens(
    settings: Mapping[str, Any], tokens: list[str], vocabulary: Mapping[str, int]
) -> list[AddedToken]:
    """Return the tokens that are matched whole, before the rest of a text is split."""
    markers = [*MARKERS, *_infill_markers(settings, vocabulary).values()]
    if "<|tool_response>" in vocabulary:  # Gemma 4, to which this is an HTML tag
        markers.remove("</s>")
    is_special = {x: False for x in markers if x in vocabulary}
    labelled = {TokenType.UNKNOWN: True, TokenType.CONTROL: True, TokenType.USER_DEFINED: False}
    types = zip(tokens, settings.get("token_type", ()), strict=False)
    is_special |= {token: labelled[kind] for token, kind in types if kind in labelled}
    is_special |= {x: True for x in ENDS if x in vocabulary}
    return [AddedToken(x, normalized=False, special=special) for x, special in is_special.items()]


def _infill_markers(settings: Mapping[str, Any], vocabulary: Mapping[str, int]) -> dict[str, str]:
    """Return the text of each fill-in-the-middle marker whose id the file does not give."""
    return {
        key: found[0]
        for key, spellings in INFILL_MARKERS.items()
        if f"{key}_token_id" not in settings
        and (found := [x for x in spellings.split() if x in vocabulary])
    }


def _make_byte_level(
    backend: Tokenizer, settings: Mapping[str, Any], vocabulary: dict[str, int], pattern: str
) -> None:
    backend.model = _bpe(vocabulary, settings["merges"], ignore_merges=pattern in IGNORES_MERGES)
    splits = [pre_tokenizers.Split(Regex(x), "isolated") for x in PATTERNS[pattern]]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    backend.decoder = decoders.ByteLevel()


def _make_sentencepiece(
    backend: Tokenizer, settings: Mapping[str, Any], vocabulary: dict[str, int], special: set[str]
) -> None:
    if settings["model"] == "gemma4":
        backend.model = _bpe(vocabulary, settings["merges"], byte_fallback=True)
        backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n+"), "isolated")
    else:
        merges = _merges_by_score(vocabulary, settings.get("scores"), special)
        backend.model = BPE(vocabulary, merges, byte_fallback=True)
    encoding: list[Any] = [normalizers.Replace(" ", SPACE)]
    decoding: list[Any] = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if settings["model"] == "llama" and settings.get("add_space_prefix", True):
        encoding.insert(0, normalizers.Prepend(SPACE))  # at the start, and after each added token
        decoding.append(decoders.Strip(" ", left=1))
    backend.normalizer = normalizers.Sequence(encoding)
    backend.decoder = decoders.Sequence(decoding)


def _bpe(vocabulary: dict[str, int], merges: list[str], **options: Any) -> BPE:
    """Return the model for merges that are written like "a b", where "a" may be a space."""
    pairs = [(merge[: (at := merge.find(" ", 1))], merge[at + 1 :]) for merge in merges]
    try:
        return BPE(vocabulary, pairs, **options)
    except Exception:
        # A vocabulary that was pruned keeps merges of tokens that it no longer has.
        pairs = [(a, b) for a, b in pairs if vocabulary.keys() >= {a, b, a + b}]
        return BPE(vocabulary, pairs, **options)


def _merges_by_score(
    vocabulary: dict[str, int], scores: list[float] | None, special: set[str]
) -> list[tuple[str, str]]:
    """Return the merges by which BPE does what SentencePiece does.

    SentencePiece joins the two neighbours that make the token with the best score, and the leftmost
    two if scores are equal, as they are for runs of spaces. A piece that grows from the left is the
    longest one, so among equals the longer token and the longer left half come first.
    """
    tokens, ids = np.array([*vocabulary], object), np.array([*vocabulary.values()])
    whole, left, right, cut = _cuts([*vocabulary])
    rank = -np.array(scores)[ids] if scores else np.zeros(len(ids))
    lengths = np.fromiter(map(len, vocabulary), int)
    order = np.lexsort((-cut, -lengths[whole], rank[whole]))
    order = order[~np.isin(ids[whole[order]], [vocabulary[x] for x in special])]
    return list(zip(tokens[left[order]], tokens[right[order]], strict=True))


def _cuts(tokens: list[str]) -> tuple[Any, ...]:
    """Return each way to cut a token into two: the indices of all three, and the left one's length.

    Gemma's tokens have over a million places to cut, so the halves are looked up all at once, by a
    64-bit polynomial hash that running sums give for any range of characters.
    """
    lengths = np.fromiter(map(len, tokens), int)
    ends = lengths.cumsum()
    starts = ends - lengths
    characters = np.frombuffer("".join(tokens).encode("utf-32-le"), np.uint32) + np.uint64(1)
    powers, inverses = (
        np.full(len(characters), x, np.uint64).cumprod() for x in (BASE, pow(BASE, -1, 1 << 64))
    )
    sums = np.concatenate([np.zeros(1, np.uint64), (characters * powers).cumsum()])
    hashes = (sums[ends] - sums[starts]) * inverses[starts]
    by_hash = hashes.argsort()
    known = hashes[by_hash]

    def find(start: Any, end: Any) -> tuple[Any, Any]:
        """Return which of these ranges are tokens, and the indices of those."""
        wanted = (sums[end] - sums[start]) * inverses[start]
        at = known.searchsorted(wanted) % len(known)
        return (found := known[at] == wanted), by_hash[at[found]]

    whole, at = np.arange(len(tokens)).repeat(lengths), np.arange(len(characters))
    found, left = find(starts[whole], at)  # an empty range is no token
    whole, at = whole[found], at[found]
    found, right = find(at, ends[whole])
    return whole[found], left[found], right, lengths[left[found]]
