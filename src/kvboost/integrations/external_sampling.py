"""Runs a batch for a caller that takes logits from the engine and samples for itself."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from kvboost.engine.client import EngineClient
from kvboost.engine.request import Task
from kvboost.errors import ContextLengthError
from kvboost.options import Generation


class ExternallySampledBatch:
    """A batch of sequences that are submitted when a `with` block begins, and aborted after it."""

    def __init__(
        self, client: EngineClient, prompts: Sequence[list[int]], generation: Generation
    ) -> None:
        self._client = client
        self._sequences = [
            client.inputs.for_generation(prompt, generation, Task.EXTERNALLY_SAMPLED)
            for prompt in prompts
        ]
        if any(x.request.max_tokens < generation.max_new_tokens for x in self._sequences):
            raise ContextLengthError("the output may pass the end of the model's context")

    def __enter__(self) -> Self:
        self._client.submit(self._sequences)
        return self

    def __exit__(self, *_: object) -> None:
        self._client.release(self._sequences)

    def logits(self, tokens: Sequence[int]) -> Tensor:  # [prompts, vocab]
        """Append one token to each sequence and return the next logits. The first call has none."""
        for sequence, token in zip(self._sequences, tokens, strict=bool(tokens)):
            self._client.supply_token(sequence, token)
        return torch.stack([self._client.next_logits(sequence) for sequence in self._sequences])
