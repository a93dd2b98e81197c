"""Requests that KVBoost makes for its own measurements.

They count in no statistics, and are neither healed nor audited.
"""

import math
import time
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from kvboost.cache.index import Namespace
from kvboost.cache.retention import Retention
from kvboost.chat.prompts import Prompt
from kvboost.engine.client import EngineClient
from kvboost.engine.outputs import OutputState
from kvboost.options import Generation, GenerationMode, Options
from kvboost.results import GenerationResult, Logprob

RECENT_PROMPTS = 256  # among which a prompt's earlier turn is looked for
ROUNDING_NATS = 0.25  # two steps of bfloat16, for logits between 16 and 32


def run_untracked(
    client: EngineClient,
    prompt: list[int],
    generation: Generation,
    namespace: Namespace,
    options: Options | None = None,
) -> GenerationResult:
    """Generate for one prompt. `options` replace the engine's for the repair."""
    entered = time.perf_counter()
    sequence = client.inputs.for_generation(
        prompt, generation, tenant=namespace, repair_options=options, is_user_request=False
    )
    client.run([sequence])
    return sequence.output.result(entered)


def warm_untracked(client: EngineClient, texts: Sequence[Prompt], namespace: Namespace) -> None:
    for text in texts:
        client.run([client.inputs.for_prefill(text, 0, Retention(), None, None, tenant=namespace)])


def conversation_numbers(prompts: Sequence[list[int]]) -> list[int]:
    """Number the conversations. A prompt joins that of a recent one which it repeats or extends."""
    numbers: list[int] = []
    for number, prompt in enumerate(prompts):
        recent = reversed(range(max(0, number - RECENT_PROMPTS), number))
        earlier = (n for n in recent if prompt[: len(prompts[n])] == prompts[n])
        numbers.append(next((numbers[n] for n in earlier), number))
    return numbers


def reply_logits(
    client: EngineClient,
    prompts: Sequence[Prompt],
    replies: Sequence[Sequence[int]],
    mode: GenerationMode,
    namespaces: Sequence[Namespace],
    **fields: Any,
) -> list[Tensor]:  # each [reply tokens, vocab]
    """Return the logits before each token of the replies, by teacher forcing, in one batch."""
    outputs = follow_replies(client, prompts, replies, mode, namespaces, **fields)
    return [torch.cat([*output.unsampled_logits]) for output in outputs]


def follow_replies(
    client: EngineClient,
    prompts: Sequence[Prompt],
    replies: Sequence[Sequence[int]],
    mode: GenerationMode,
    namespaces: Sequence[Namespace],
    **fields: Any,
) -> list[OutputState]:
    """Run the replies by teacher forcing, in one batch. `fields` are set on each request."""
    sequences = [
        client.inputs.for_teacher_forcing(prompt, reply[:-1], mode, namespace, **fields)
        for prompt, reply, namespace in zip(prompts, replies, namespaces, strict=True)
    ]
    client.run(sequences)
    return [sequence.output for sequence in sequences]


def agree_to_rounding(first: Iterable[Logprob], second: Iterable[Logprob]) -> bool:
    """Return whether two greedy outputs differ only by rounding, up to where they diverge.

    Each output's token must be in the other's top logprobs, with nearly the same value.
    """
    for a, b in zip(first, second, strict=True):
        for own, other in (a, b), (b, a):
            if not abs(own.logprob - dict(other.top).get(own.token, -math.inf)) <= ROUNDING_NATS:
                return False
        if a.token != b.token:
            break
    return True
