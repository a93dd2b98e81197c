"""Error bounds for 16-bit arithmetic, derived from stock bfloat16's error on the same input.

How far rounding moves a result depends on the model, the input and the CPU's kernel variant, so a
constant that suits one machine fails on another. These bounds are measured where the test runs.
"""

import copy

import torch

from kvboost.kernels.reference import round_to_int8

# Our kernels round at fewer points than stock bfloat16, so their error is smaller on average. But
# the two errors are separate draws of rounding noise, and on one input ours can be the larger:
# over random prompts `avx512_bf16`, which rounds the most, reaches 1.3 times stock's error on the
# tiny Llama, and 1.6 times on a mixture of experts. A wrong position or mask costs far more.
FACTOR = 2


def in_bfloat16(model):
    """Return a bfloat16 copy of a stock model.

    What `from_pretrained` leaves in float32 stays so: the tensors that the model names, and the
    RoPE frequencies, whose rounding would add an error that grows with the position.
    """
    rounded = copy.deepcopy(model)
    kept = ["inv_freq", *(getattr(model, "_keep_in_fp32_modules_strict", None) or ())]
    for name, tensor in [*rounded.named_parameters(), *rounded.named_buffers()]:
        if tensor.is_floating_point() and not any(part in name for part in kept):
            tensor.data = tensor.data.bfloat16()
    return rounded


def bfloat16_products():
    """Return a context in which PyTorch computes matrix products and attention in bfloat16."""
    return torch.autocast("cpu", torch.bfloat16)


def assert_error_within_bound(error, stock_error):
    """Check an error against the same measure of stock bfloat16's error."""
    assert error <= FACTOR * stock_error, (
        f"the error against float32 is {error:.3g}, over {FACTOR} times "
        f"stock bfloat16's {stock_error:.3g}"
    )


def assert_within_rounding(actual, float32, bfloat16):
    """Check the largest error of `actual`, given the stock result in both precisions."""
    assert actual.shape == float32.shape == bfloat16.shape
    assert_error_within_bound(*(float((x - float32).abs().max()) for x in (actual, bfloat16)))


def assert_logits_within_rounding(logits, model, ids, int8=False):
    """Check the logits of the token after `ids` against the float32 stock `model`.

    With `int8`, the bfloat16 model also rounds activations, as kernels do for quantized weights.
    """
    rounded = in_bfloat16(model)
    for module in rounded.base_model.modules() if int8 else ():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(lambda _, x: round_to_int8(x[0].float()).bfloat16())
    with torch.inference_mode():
        float32, bfloat16 = (
            stock(torch.tensor([ids]), logits_to_keep=1).logits[0, -1].float()
            for stock in (model, rounded)
        )
    assert_within_rounding(logits, float32, bfloat16)
