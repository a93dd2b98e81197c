import torch
from torch.overrides import TorchFunctionMode

from kvboost import KVBoost
from kvboost.model import ModelRunner
from tests.awq_files import write_awq
from tests.bounds import assert_logits_within_rounding
from tests.families import least_budget, stock
from tests.models import text, tiny_model

SMALL = {"num_hidden_layers": 2, "num_key_value_heads": 1, "intermediate_size": 96}


def assert_near(model, prompt, result):
    if result.exact:
        assert_logits_within_rounding(result.first_token_logits, model, prompt)
    else:  # Moved or quantized KV adds an error that is not rounding.
        assert (result.first_token_logits - stock(model, prompt)[-1]).abs().max() < 0.25


def test_a_tiny_model_runs_through_every_kernel(tmp_path, tokenizer, device, monkeypatch):
    from kvboost.kernels import gpu

    monkeypatch.setattr(
        "kvboost.cache.store.fetch.STALL_TIMEOUT", 600
    )  # for the interpreter, or a compiler
    launched, launch = set(), gpu._launch
    monkeypatch.setattr(gpu, "_launch", lambda *x: launched.add(x[0].__name__) or launch(*x))
    model = write_awq(tiny_model("qwen2", **SMALL), tokenizer, tmp_path)
    options = {"device": device.type, "disk_cache_dir": tmp_path / "kv", "kv_cache_bits": 8}
    options |= {"max_cache_bytes": "1MB", "recompute_ratio": 0.9}
    with KVBoost.from_pretrained(tmp_path, **options) as engine:
        assert_near(model, text(0, 70), engine.generate(text(0, 70), 2))
        assert_near(model, prompt := [1, *text(0, 70)], result := engine.generate(prompt, 1))
        assert (engine.kernels, result.moved_tokens > 0) == ("triton", True)
    result = KVBoost.from_pretrained(tmp_path, **options).generate(text(0, 70), 1)
    assert_near(model, text(0, 70), result)
    assert result.cached_tokens == 69
    assert launched == {"attend", "add_scores", "move", "dequantize", "linear"}


def test_layers_stream_to_the_device(serve, device):
    model, options = (
        tiny_model(**SMALL | {"num_hidden_layers": 3}),
        {"dtype": None, "device": device.type},
    )
    engine = serve(model, weight_budget=least_budget(serve, model, **options), **options)
    assert_near(model, text(0, 30), engine.generate(text(0, 30), 2))
    assert engine.support.streamed_layers == 3


def test_kv_spills_from_the_device(serve, device):
    model = tiny_model(**SMALL)
    engine = serve(model, dtype=None, device=device.type, max_cache_bytes="1MB", kv_budget=50_000)
    assert_near(model, text(0, 300), engine.generate(text(0, 300), 2))


class HostWaits(TorchFunctionMode):
    """Records each call that would make the host wait for a GPU."""

    WAITS = "cpu item tolist numpy nonzero unique argwhere __int__ __float__ __bool__ __index__"

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in self.WAITS.split():
            self.seen.append(function.__name__)
        return function(*args, **kwargs or {})


def test_a_step_waits_for_the_device_only_to_read_its_logits(serve, device, monkeypatch):
    engine, run, waits = (
        serve(tiny_model(**SMALL), dtype=None, device=device.type, speculation="off"),
        ModelRunner.run,
        HostWaits(),
    )
    engine.warm([1])

    def recorded_run(*arguments):
        with waits:
            return run(*arguments)

    def unrecorded_launch(kernel, grid, *arguments):
        with torch._C.DisableTorchFunction():  # the interpreter's own copies
            kernel[grid](*arguments)

    monkeypatch.setattr(ModelRunner, "run", recorded_run)
    monkeypatch.setattr("kvboost.kernels.gpu._launch", unrecorded_launch)
    engine.generate_batch([text(0, 9), text(1, 5)], 3, ignore_eos=True)
    assert waits.seen == ["cpu"] * 3
