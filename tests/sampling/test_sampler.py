import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from kvboost.options import Generation
from kvboost.sampling.sampler import Sampler

CHANCES = torch.tensor([0.5, 0.3, 0.15, 0.05])


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [0.5, 0.3, 0.15, 0.05]),
        ({"temperature": 0.5}, [0.25, 0.09, 0.0225, 0.0025]),
        ({"temperature": 0}, [1, 0, 0, 0]),
        ({"temperature": 1e-300}, [1, 0, 0, 0]),
        ({"top_k": 2}, [0.5, 0.3, 0, 0]),
        ({"top_k": 99}, [0.5, 0.3, 0.15, 0.05]),
        ({"top_p": 0.9}, [0.5, 0.3, 0.15, 0]),
        ({"top_p": 0}, [1, 0, 0, 0]),
        ({"min_p": 0.5}, [0.5, 0.3, 0, 0]),
        ({"repetition_penalty": 2}, [0.25, 0.3, 0.15, 0.05]),
    ],
)
@pytest.mark.parametrize("seed", [0, None])
def test_tokens_are_drawn_from_the_asked_distribution(settings, weights, seed):
    torch.manual_seed(0)
    sampler = Sampler(Generation(do_sample=True, seed=seed, **settings))
    draws = [sampler.choose(CHANCES.log(), np.array([0])) for _ in range(3000)]
    shares, expected = np.bincount(draws, minlength=4) / 3000, np.array(weights) / sum(weights)
    np.testing.assert_allclose(shares, expected, atol=0.03)
    assert not shares[expected == 0].any()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"top_k": 7},
        {"top_p": 0.83},
        {"top_p": 0},
        {"min_p": 0.05},
        {"min_p": 1},
        {"top_k": 40, "top_p": 0.93, "min_p": 0.1},
    ],
    ids=str,
)
def test_a_seed_gives_the_tokens_of_transformers_even_among_equal_logits(settings):
    sampler = Sampler(Generation(do_sample=True, seed=5, temperature=0.7, **settings))
    warpers = {"top_k": TopKLogitsWarper, "top_p": TopPLogitsWarper, "min_p": MinPLogitsWarper}
    inputs, generator = torch.Generator().manual_seed(0), torch.Generator().manual_seed(5)
    for step in range(120):
        logits = torch.randn(500, generator=inputs) * (0.3, 1, 4)[step % 3]
        logits = (2 * logits).round() / 2 if step % 2 else logits
        scores = logits.double()[None] / 0.7
        for name, value in settings.items():
            scores = warpers[name](value)(None, scores)
        expected = int(torch.multinomial(scores.softmax(-1), 1, generator=generator))
        assert sampler.choose(logits, np.array([0])) == expected


def test_top_p_keeps_only_as_many_equal_logits_as_it_needs():
    torch.manual_seed(0)
    sampler = Sampler(Generation(do_sample=True, top_p=0.6))
    logits = torch.tensor([0.5, 0.125, 0.125, 0.125, 0.125]).log()
    drawn = {sampler.choose(logits, np.array([0])) for _ in range(200)}
    assert (0 in drawn, len(drawn)) == (True, 2)
