"""How likely tokens were."""

from collections.abc import Sequence

from torch import Tensor

from kvboost.results import Logprob


def logprobs(logits: Tensor, tokens: Sequence[int], top: int) -> list[Logprob]:
    """`logits` is [rows, vocabulary], and `tokens` has what came after each row."""
    found = []
    for row, token in zip(logits, tokens, strict=True):
        scores = row.log_softmax(-1)
        best = scores.topk(min(top, len(scores)))
        likeliest = zip(best.indices.tolist(), best.values.tolist(), strict=True)
        found.append(Logprob(token, float(scores[token]), tuple(likeliest)))
    return found
