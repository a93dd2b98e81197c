"""What Triton's compiler makes of the kernels, through the stub driver of `compile.py`."""

import json
import os
import subprocess
import sys

ARCHITECTURES = 80, 86, 89, 90
SHARED_MEMORY = 99 << 10  # of sm_86 and sm_89, which have the least
KERNELS = {
    *("_attend", "_merge_splits", "_add_scores", "_add_and_norm", "_rotate_and_write", "_gate"),
    *("_move", "_sum_groups", "_shift_groups", "_dequantize_kv"),
    *("_product", "_dequantize", "_convolve", "_recur"),
}


def lines_of(module):
    settings = {k: x for k, x in os.environ.items() if k != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", f"tests.gpu.{module}"]
    result = subprocess.run(command, env=settings, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_every_kernel_fits_the_registers_and_shared_memory_of_each_architecture(
    pytestconfig, tmp_path, monkeypatch
):
    # Triton's keys cover the source, the options and the compiler, so a later run compiles only
    # the kernels that have changed.
    cache = getattr(pytestconfig, "cache", None)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(cache.mkdir("triton") if cache else tmp_path))
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "0")  # the default from Triton 3.10 on
    compiled = lines_of("compile")
    expected = {(kernel, sm) for kernel in KERNELS for sm in ARCHITECTURES}
    assert {(x["kernel"], x["sm"]) for x in compiled} == expected
    assert [x for x in compiled if x["spilled"] or x["shared"] > SHARED_MEMORY] == []
    assert all(x["fuses_multiply_add"] for x in compiled)


def test_nothing_compiles_after_the_warm_up():
    (report,) = lines_of("late_variants")
    assert all(x["used"] > 5 for x in report.values())
    assert {name: x["late"] for name, x in report.items() if x["late"]} == {}
