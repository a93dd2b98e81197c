"""Loads a checkpoint's tokenizer and chat template, and finds the tokens that end a reply."""

import logging
from contextlib import suppress
from typing import Any

from transformers import AutoTokenizer

from kvboost.errors import ModelError, explained
from kvboost.model.loaders.checkpoint import Checkpoint, check_downloaded, check_plain_json

JSON_FILES = (
    "tokenizer_config.json",
    "tokenizer.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
)
VOCABULARIES = "tokenizer.json", "vocab.*", "*.model", "*.tiktoken", "tekken.json"
REPLY = "Zebra"  # marks the end of the assistant's text in a rendered chat

log = logging.getLogger("kvboost")


def read_tokenizer(checkpoint: Checkpoint, config: Any) -> Any:
    arguments = checkpoint.load_options
    if checkpoint.options.subfolder and not any(map(checkpoint.path, JSON_FILES)):
        arguments["subfolder"] = ""  # a training run keeps one tokenizer above its checkpoints
    try:
        with explained(f"the tokenizer of {checkpoint} does not load"):
            tokenizer = AutoTokenizer.from_pretrained(checkpoint.name, config=config, **arguments)
            has_vocabulary = bool(tokenizer.encode("a", add_special_tokens=False))
    except ModelError:
        _check_files(checkpoint)
        raise
    if not has_vocabulary:
        raise _no_tokenizer(checkpoint)
    _settle_template(tokenizer, checkpoint)
    return tokenizer


def add_end_tokens(generation_config: Any, tokenizer: Any, vocab_size: int) -> None:
    """Make generation also stop at the tokenizer's EOS, and where the chat template ends a reply.

    Fine-tuning often changes these two, and leaves the base model's generation config in place.
    """
    declared = generation_config.eos_token_id
    ends = list(declared) if isinstance(declared, list | tuple) else [declared]
    ends += [tokenizer.eos_token_id, _end_of_reply(tokenizer)]
    ends = [token for token in dict.fromkeys(ends) if token is not None]
    if not all(type(token) is int for token in ends):
        raise ModelError(
            f"eos_token_id is {declared!r} in the model's generation_config.json or config.json; "
            "make it a whole number, or a list of them"
        )
    if outside := [token for token in ends if vocab_size <= token < len(tokenizer)]:
        log.warning(
            "the end token %a has no embedding, so the model cannot write or read it; if it was "
            "added for training, save the model after resize_token_embeddings",
            tokenizer.convert_ids_to_tokens(outside[0]),
        )
    generation_config.eos_token_id = [token for token in ends if token < vocab_size]


def _end_of_reply(tokenizer: Any) -> int | None:
    """Return the added token that the chat template writes right after the assistant's text."""
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": REPLY}]
    with suppress(Exception):  # there may be no template, and one may raise anything
        after = tokenizer.apply_chat_template(chat, tokenize=False).partition(REPLY)[2].lstrip()
        added = {x.content: n for n, x in tokenizer.added_tokens_decoder.items() if x.special}
        return int(added[max((text for text in added if after.startswith(text)), key=len)])
    return None


def _settle_template(tokenizer: Any, checkpoint: Checkpoint) -> None:
    """Choose the chat template when several files hold one."""
    if not tokenizer.chat_template:  # older processors saved it in a file of their own
        tokenizer.chat_template = (checkpoint.json("chat_template.json") or {}).get("chat_template")
    if not isinstance(template := tokenizer.chat_template, str):
        return
    tokenizer.chat_template = template = template.removeprefix("\ufeff")
    if checkpoint.glob("chat_template.jinja"):
        other = (checkpoint.json("tokenizer_config.json") or {}).get("chat_template")
        if isinstance(other, str) and other.split() != template.split():
            log.warning(
                "%a has different chat templates in chat_template.jinja and tokenizer_config.json. "
                "The first is used, as in transformers; remove the stale one",
                str(checkpoint),
            )


def _check_files(checkpoint: Checkpoint) -> None:
    """Raise `ModelError` if a file shows why the tokenizer did not load."""
    vocabularies = [path for pattern in VOCABULARIES for path in checkpoint.glob(pattern)]
    if checkpoint.folder and not vocabularies:
        raise _no_tokenizer(checkpoint)
    for path in vocabularies:
        check_downloaded(path)
    for path in filter(None, map(checkpoint.path, JSON_FILES)):
        check_plain_json(path)


def _no_tokenizer(checkpoint: Checkpoint) -> ModelError:
    return ModelError(
        f"{checkpoint} has no tokenizer files; save there the tokenizer that the model was "
        "trained with"
    )
