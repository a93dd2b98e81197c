"""Runs a batch of any size in bounded memory."""

from contextlib import closing, suppress
from dataclasses import replace

import torch

from kvboost.engine.client import EngineClient
from kvboost.engine.sequence import Sequence
from kvboost.errors import OptionError
from kvboost.kernels.spill import SpillFile
from kvboost.results import GenerationResult

MAX_LOGIT_BYTES = 64 << 20  # of the results' `first_token_logits` that stay in memory


def run_batch(
    client: EngineClient, sequences: list[Sequence], entered: float
) -> list[GenerationResult]:
    """Return the sequences' results. In a large batch, their logits are mapped from a file."""
    results: list[GenerationResult] = []
    spill, num_spilled = None, 0
    with closing(client.run_in_order(sequences)) as finished:
        for sequence in finished:
            results.append(result := sequence.output.result(entered))
            if (len(results) - num_spilled) * result.first_token_logits.nbytes > MAX_LOGIT_BYTES:
                with suppress(OptionError):  # with no room on disk, they stay in memory
                    spill = spill or SpillFile(client.options.spill_dir)
                    results[num_spilled:] = _spilled(results[num_spilled:], spill)
                for number in range(num_spilled, len(results)):
                    sequences[number].output.first_logits = results[number].first_token_logits
                num_spilled = len(results)
    return results


def _spilled(results: list[GenerationResult], spill: SpillFile) -> list[GenerationResult]:
    logits = torch.stack([result.first_token_logits for result in results])
    mapped = spill.append(logits.flatten().view(torch.uint8)).view(logits.dtype).view(logits.shape)
    return [replace(x, first_token_logits=row) for x, row in zip(results, mapped, strict=True)]
