"""Measures how far each engine's predictions are from the 16-bit model's, over real text."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from kvboost.api import KVBoost, client_of
from kvboost.bench.speed.comparison import Report
from kvboost.options import GenerationMode
from kvboost.sampling.divergence import divergence

WINDOW = 512  # tokens; a longer text is cut up, since every position's logits are held at once

AllLogits = Callable[[list[int]], Tensor]  # from token ids to [tokens, vocab]


@dataclass(frozen=True)
class Accuracy:
    """One engine's predictions against the reference's, as means over all positions."""

    engine: str
    tokens: int
    divergence: float  # KL(reference || engine), in nats
    same_top_token: float


def accuracies(
    reference: Any, engines: Mapping[str, AllLogits], ids: list[int], report: Report
) -> list[Accuracy]:
    """Compare each engine's logits for the text `ids` with those of a `transformers` model."""
    divergences, same = dict.fromkeys(engines, 0.0), dict.fromkeys(engines, 0)
    for start in range(0, len(ids), WINDOW):
        window = ids[start : start + WINDOW]
        report("accuracy: the reference", start / len(ids))
        with torch.inference_mode():
            expected = reference(torch.tensor([window]), use_cache=False).logits[0]
        for name, all_logits in engines.items():
            report(f"accuracy: {name}", start / len(ids))
            logits = all_logits(window)
            divergences[name] += sum(map(divergence, expected, logits))
            same[name] += int((expected.argmax(-1) == logits.argmax(-1)).sum())
    return [Accuracy(x, len(ids), divergences[x] / len(ids), same[x] / len(ids)) for x in engines]


def kvboost_logits(engine: KVBoost, ids: list[int]) -> Tensor:
    """Return the logits of every position, which the runner computes for prompt logprobs."""
    rows: list[Tensor] = []
    runner = client_of(engine).runner
    execute = runner.execute

    def record(*arguments: Any) -> Any:
        output = execute(*arguments)
        rows.extend(
            each.logits.to("cpu", copy=True) for each in output.batch if each.logits is not None
        )
        return output

    with patch.object(runner, "execute", record):
        engine.generate(ids, 1, GenerationMode.BASELINE, prompt_logprobs=0)
    return torch.cat(rows)
