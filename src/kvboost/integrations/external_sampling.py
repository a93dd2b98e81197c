"""Requests for a caller that wants logits, and picks the tokens itself."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from kvboost.engine.client import EngineClient
from kvboost.errors import ContextLengthError
from kvboost.options import Generation
from kvboost.sampling.fed import FedReply


class Feeding:
    def __init__(
        self, client: EngineClient, prompts: Sequence[list[int]], generation: Generation
    ) -> None:
        self._client = client
        self._requests = [client.inputs.request(each, generation, FedReply) for each in prompts]
        self._replies = [x.reply for x in self._requests if isinstance(x.reply, FedReply)]
        if any(reply.limit < generation.max_new_tokens for reply in self._replies):
            raise ContextLengthError("the reply may pass the end of the model's context")

    def __enter__(self) -> Self:
        self._client.loop.arriving.extend(self._requests)
        return self

    def __exit__(self, *_: object) -> None:
        self._client.leave(self._requests)

    def logits(self, tokens: Sequence[int]) -> Tensor:  # [prompts, vocabulary]
        """After one more token for each prompt; the first time, after none."""
        for reply, token in zip(self._replies, tokens, strict=bool(tokens)):
            reply.feed(token)
        for request in self._requests:
            self._client.next_piece(request)
        return torch.stack([reply.logits for reply in self._replies])
