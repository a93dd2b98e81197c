import numpy as np
import pytest
import torch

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
def test_tokens_are_drawn_from_the_asked_distribution(settings, weights):
    sampler = Sampler(Generation(do_sample=True, seed=0, **settings))
    draws = [sampler.choose(CHANCES.log(), np.array([0])) for _ in range(3000)]
    shares, expected = np.bincount(draws, minlength=4) / 3000, np.array(weights) / sum(weights)
    np.testing.assert_allclose(shares, expected, atol=0.03)
    assert not shares[expected == 0].any()
