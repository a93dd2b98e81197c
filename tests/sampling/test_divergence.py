import pytest
import torch

from kvboost.sampling.divergence import Distributions, divergence


def test_the_top_tokens_give_nearly_all_of_the_divergence_and_never_more():
    chance = torch.Generator().manual_seed(0)
    reference = 4 * torch.randn(5, 20_000, generator=chance)
    other = reference + 0.3 * torch.randn(5, 20_000, generator=chance)
    whole = torch.tensor([*map(divergence, reference, other)], dtype=torch.float64)
    shares = Distributions.of(reference).divergences(other) / whole
    assert 0.8 < shares.min() <= shares.max() <= 1


def test_agreement_counts_positions_with_the_same_top_token():
    reference = torch.tensor([[2.0, 1, 0], [0, 1, 2]])
    distributions = Distributions.of(reference)
    assert distributions.agreement(reference).divergence == 0
    found = distributions.agreement(reference[[0, 0]])
    assert found.same_top_token == 0.5
    assert found.divergence == pytest.approx(divergence(reference[1], reference[0]) / 2)
