import torch

from kvboost.kernels.pages import free_weight


def test_giving_up_a_weight_spares_what_lies_beside_it():
    whole = torch.ones(30_000)
    weight = whole[5001:25_001]
    free_weight(weight)
    assert weight.numel() == 0
    assert whole[:5001].all()
    assert whole[25_001:].all()
