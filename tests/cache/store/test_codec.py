import numpy as np
import pytest
import torch

from kvboost.cache.pool import KVPool
from kvboost.cache.spec import KVCacheSpec
from kvboost.cache.store.codec import Codec

CPU = torch.device("cpu")


def key_at(codec, kv, position=0):
    """Encode and decode the tensor `kv`, and return the result as a tensor."""
    tokens = kv.shape[3]
    pool, slots = (
        KVPool(codec.spec, tokens * codec.spec.bytes_per_token, CPU),
        np.arange(tokens)[::-1],
    )
    pool.kv[:, :, :, slots.copy()] = kv.to(codec.spec.dtype)
    data = codec.encode(pool.read(slots), position)
    assert len(data) == codec.size(tokens)
    pool.write(np.arange(tokens), codec.decode(memoryview(data), tokens, position))
    return pool.kv.float()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("bits", "error"), [(16, 0), (8, 0.04), (4, 0.35)])
@pytest.mark.parametrize(("tokens", "head_dim"), [(1, 2), (33, 6), (128, 64), (70, 80)])
def test_the_error_is_within_half_a_step(dtype, bits, error, tokens, head_dim):
    torch.manual_seed(0)
    kv = torch.randn(2, 2, 3, tokens, head_dim).to(dtype).float()
    codec = Codec(KVCacheSpec.uniform(2, 3, head_dim, dtype), bits, [np.float32([[1.0]])])
    assert (key_at(codec, kv, 5) - kv).abs().max() <= error


@pytest.mark.parametrize(("bits", "gain"), [(8, 1.88), (4, 3.2)])
def test_quantized_kv_is_bit_packed(bits, gain):
    shape = KVCacheSpec.uniform(32, 5, 64, torch.bfloat16)
    assert 128 * shape.bytes_per_token / Codec(shape, bits, [np.float32([[]])]).size(
        128
    ) == pytest.approx(gain, 0.01)


def test_a_large_channel_of_the_keys_or_token_of_the_values_spoils_nothing_else():
    torch.manual_seed(0)
    frequencies, angles = np.float32([[1.0, 0.3]]), torch.arange(900, 964.0)
    kv = torch.randn(1, 2, 1, 64, 4)
    kv[0, 0, 0, :, 0] += 100 * angles.cos()  # a bias of 100, as the model rotates it
    kv[0, 0, 0, :, 2] += 100 * angles.sin()
    kv[0, 1, 0, 7] *= 100
    error = (
        key_at(Codec(KVCacheSpec.uniform(1, 1, 4, torch.float32), 4, [frequencies]), kv, 900) - kv
    ).abs()
    error[0, 1, 0, 7] = 0
    assert 0.01 < error.max() < 0.35


def test_constant_and_huge_values_stay_finite():
    kv = torch.zeros(1, 2, 1, 3, 4)
    kv[0, 1, 0, 1] = torch.tensor([1e30, -1e30, torch.inf, torch.nan])
    out = key_at(Codec(KVCacheSpec.uniform(1, 1, 4, torch.bfloat16), 8, [np.float32([[1, 1]])]), kv)
    assert out.isfinite().all()
    assert not out[0, 0].any()
