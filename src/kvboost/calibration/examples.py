"""Turns prompts into training examples, and keeps them in a folder so that a run can resume."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Self

import numpy as np
import torch
from safetensors.torch import load_file, save
from torch import Tensor

from kvboost.api.replay import reply_logits, warm_untracked
from kvboost.cache.index import Namespace
from kvboost.calibration.files import write_whole
from kvboost.chat.prompts import Prompt
from kvboost.engine.client import EngineClient
from kvboost.options import Generation, GenerationMode, Options
from kvboost.sampling.divergence import Distributions

BATCH_SIZE = 12  # prompts whose replies are decoded together

Report = Callable[[str, float], object]


@dataclass(frozen=True)
class Example:
    """A question over approximate KV, its reply, and what a full prefill predicts along both."""

    kv: Tensor  # `HostKV` of the tokens before the question, as bytes
    tokens: Tensor  # the question, and the reply without its last token
    reply_length: int
    targets: Distributions  # after each of `tokens`

    @classmethod
    def load(cls, path: Path) -> Self:
        x = load_file(path)
        targets = Distributions(x["top_tokens"], x["top_logprobs"])
        return cls(x["kv"], x["tokens"], int(x["reply_length"]), targets)

    def save(self, path: Path) -> None:
        tensors = {"kv": self.kv, "tokens": self.tokens}
        tensors |= {"top_tokens": self.targets.tokens, "top_logprobs": self.targets.logprobs}
        write_whole(path, save(tensors | {"reply_length": torch.tensor(self.reply_length)}))


@dataclass(frozen=True)
class _Served:
    number: int
    kv: Tensor
    question_start: int


def collect_examples(
    client: EngineClient,
    prompts: Sequence[list[int]],
    corpus: Sequence[Prompt],
    generation: Generation,
    options: Options,
    folder: Path,
    report: Report,
) -> dict[int, Path]:
    """Replay the prompts in order, and return the examples' files by the prompts' numbers.

    A prompt gives an example if it used moved text. `options` decide its repair.
    """
    if not (done := folder / "collected").exists():
        with client.private_namespace() as served, client.private_namespace() as exact:
            for number, text in enumerate(corpus):
                report("warming", number / len(corpus))
                warm_untracked(client, [text], served)
            for _, numbers in groupby(range(len(prompts)), lambda number: number // BATCH_SIZE):
                batch = []
                for number in numbers:
                    report(
                        f"replaying prompt {number + 1} of {len(prompts)}", number / len(prompts)
                    )
                    found = _serve(client, prompts[number], number, served, options)
                    batch += [found] if found and not _path(folder, number).exists() else []
                examples = _with_targets(client, prompts, batch, generation, exact)
                for each, example in zip(batch, examples, strict=True):
                    example.save(_path(folder, each.number))
        done.touch()
    return {n: path for n in range(len(prompts)) if (path := _path(folder, n)).exists()}


def _path(folder: Path, number: int) -> Path:
    return folder / f"example-{number:07}.safetensors"


def _serve(
    client: EngineClient, prompt: list[int], number: int, namespace: Namespace, options: Options
) -> _Served | None:
    """Prefill a prompt as a request would, and return its KV if that is approximate."""
    sequence = client.inputs.for_generation(
        prompt, Generation(1), tenant=namespace, repair_options=options, is_user_request=False
    )
    client.run([sequence])
    if (start := sequence.output.calibrated_from) is None:
        return None
    with client.between_steps() as core:
        lookup, windows = sequence.lookup, core.cache.windows
        exact = core.cache.exact_prefix(lookup)
        slots = core.cache.index.extend_prefix(lookup.namespace, lookup.tokens, exact).slots[:start]
        if len(slots) < start or (windows and windows.is_trimmed(slots).any()):
            return None  # the pool was too small to keep it
        return _Served(number, torch.from_numpy(core.pool.read(slots).view(np.uint8)), start)


def _with_targets(
    client: EngineClient,
    prompts: Sequence[list[int]],
    batch: Sequence[_Served],
    generation: Generation,
    namespace: Namespace,
) -> list[Example]:
    """Answer the prompts from exact KV, and record the distributions along question and reply."""
    exactly = replace(generation, mode=GenerationMode.PREFIX_CACHE)
    sequences = [
        client.inputs.for_generation(
            prompts[each.number], exactly, tenant=namespace, is_user_request=False
        )
        for each in batch
    ]
    client.run(sequences)
    examples = []
    for each, sequence in zip(batch, sequences, strict=True):
        text, start = sequence.tokens.tolist(), each.question_start
        (logits,) = reply_logits(
            client, [text[: start + 1]], [text[start + 1 :]], exactly.mode, [namespace]
        )
        tokens, reply_length = torch.tensor(text[start:-1]), len(sequence.output.token_ids)
        examples.append(Example(each.kv, tokens, reply_length, Distributions.of(logits)))
    return examples
