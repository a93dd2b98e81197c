import sys
import warnings
from pathlib import Path

import pytest

from kvboost import OptionError, kernels
from kvboost.kernels import self_check
from kvboost.kernels.native import NativeKernels, variants
from tests.bounds import assert_logits_within_rounding
from tests.models import text


def test_the_fastest_variant_is_the_default_except_in_float32(serve):
    assert serve(dtype=None).kernels == variants()[0]
    assert serve(dtype="float32").kernels == "pytorch"


def test_a_variable_forces_other_kernels(serve, monkeypatch):
    for name in (variants()[-1], "pytorch"):
        monkeypatch.setenv("KVBOOST_KERNELS", name)
        assert serve(dtype=None).kernels == name
    monkeypatch.setenv("KVBOOST_KERNELS", "mmx")
    with pytest.raises(OptionError, match=r"'mmx'.*pytorch"):
        serve(dtype=None)


@pytest.mark.parametrize("wrong_rows", [1, 37])
def test_a_variant_that_gives_wrong_results_steps_down(monkeypatch, wrong_rows):
    fastest, linear = variants()[0], NativeKernels.linear

    def faulty(self, x, matrix):
        is_wrong = self.name == fastest and matrix.quant_format and len(x) == wrong_rows
        return linear(self, x, matrix) * (1.001 if is_wrong else 1)

    monkeypatch.setattr(NativeKernels, "linear", faulty)
    monkeypatch.setattr(
        self_check, "gives_right_results", self_check.gives_right_results.__wrapped__
    )
    with pytest.warns(RuntimeWarning, match=f"{fastest} kernels give wrong results"):
        assert kernels.cpu_kernels().name == [*variants(), "pytorch"][1]


def test_threads_follow_torch_up_to_the_containers_quota(monkeypatch):
    monkeypatch.setattr("kvboost.kernels.native.cores_allowed", lambda: [6, 4])
    native = kernels.cpu_kernels()
    for asked, used in ((3, 3), (64, 4)):
        monkeypatch.setattr("torch.get_num_threads", lambda asked=asked: asked)
        assert native.threads == used


def test_without_the_extension_the_reference_kernels_serve_after_one_warning(
    serve, model, monkeypatch
):
    monkeypatch.setitem(sys.modules, "kvboost.kernels.native", None)
    monkeypatch.setitem(sys.modules, "kvboost.kernels._native", None)
    kernels._warn_of_no_extension.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        engine, _ = serve(dtype=None), serve(dtype=None)
    assert ["C kernels are not built" in str(each.message) for each in caught] == [True]
    logits = engine.generate(text(0, 50), 1).first_token_logits
    assert_logits_within_rounding(logits, model, text(0, 50))


@pytest.mark.skipif("avx512_bf16" not in variants(), reason="this processor has no AVX-512 BF16")
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_bfloat16_variant_comes_later_on_intel_where_it_is_slower():
    is_intel = "GenuineIntel" in Path("/proc/cpuinfo").read_text()
    assert (variants().index("avx512") < variants().index("avx512_bf16")) == is_intel
