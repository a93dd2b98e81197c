import torch

from kvboost.kernels.pages import give_up


def test_giving_up_a_weight_spares_what_lies_beside_it():
    whole = torch.ones(30_000)
    weight = whole[5001:25_001]
    give_up(weight)
    assert weight.numel() == 0
    assert whole[:5001].all()
    assert whole[25_001:].all()
