"""The embedding model, run by `sentence-transformers` with its own pooling and normalisation."""

import copy
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sentence_transformers import SentenceTransformer

from kvboost.chat.conversation import checked_text
from kvboost.chat.prompts import MAX_CHARACTERS_PER_TOKEN
from kvboost.errors import ContextLengthError, PromptError, explained
from kvboost.options import Options

BATCH_TOKENS = 256  # in one pass, with padding. Generation waits for it, so it is small


class Input(NamedTuple):
    number: int  # in the request
    text: str
    tokens: int


class Embedder:
    def __init__(self, name: str, device: str, options: Options) -> None:
        with explained(f"cannot load the embedding model {name!r}"):
            self._model: Any = SentenceTransformer(
                name,
                device=device,
                token=options.token,
                cache_folder=options.cache_dir,
                local_files_only=options.local_files_only,
                trust_remote_code=options.trust_remote_code,
            )
            self.dimensions: int = self.embed([Input(0, "a", 1)]).shape[1]
            self.max_tokens = int(self._model.max_seq_length or 0)
            if not self.max_tokens:
                raise ValueError("it has no max_seq_length")
        # The model's own tokenizer is in use by the engine thread.
        self._tokenizer, self._lock = copy.deepcopy(self._model.tokenizer), threading.Lock()
        self._prompt: str = self._model.prompts.get(self._model.default_prompt_name or "") or ""

    def checked(self, number: int, text: str, truncate_to: int | None) -> Input:
        """Count a text's tokens. One that is too long is cut if that was asked for, or refused."""
        if not checked_text(text):
            raise PromptError(f"input {number} is empty")
        limit = min(truncate_to or self.max_tokens, self.max_tokens)
        start = text[: MAX_CHARACTERS_PER_TOKEN * limit]
        with self._lock:
            encoded = self._tokenizer(
                self._prompt + start,
                truncation=True,
                max_length=limit + (not truncate_to),
                return_offsets_mapping=bool(truncate_to),
            )
        count = len(encoded["input_ids"])
        if truncate_to:
            end = max(end for _, end in encoded["offset_mapping"]) - len(self._prompt)
            return Input(number, start[: max(0, end)] if count == limit else start, count)
        if count > limit or len(start) < len(text):
            raise ContextLengthError(
                f"input {number} is longer than the embedding model's {limit:,} tokens; split it, "
                "or set truncate_prompt_tokens"
            )
        return Input(number, text, count)

    def embed(self, batch: Sequence[Input]) -> NDArray[np.float32]:  # [inputs, dimensions]
        texts = [each.text for each in batch]
        vectors = self._model.encode(texts, batch_size=len(texts), show_progress_bar=False)
        return np.asarray(vectors, np.float32)


def batches(inputs: Sequence[Input]) -> Iterator[list[Input]]:
    """Group inputs of like length, within `BATCH_TOKENS`."""
    batch: list[Input] = []
    for each in sorted(inputs, key=lambda each: each.tokens):
        if batch and (len(batch) + 1) * each.tokens > BATCH_TOKENS:
            yield batch
            batch = []
        batch.append(each)
    yield batch
