"""The C kernels build with clang, run on torch's OpenMP runtime, and say why if they are absent."""

import json
import os
import pty
import re
import shutil
import subprocess
import sys
from ctypes.util import find_library
from pathlib import Path

import pytest

from kvboost.kernels import build
from kvboost.kernels.native import variants
from scripts import bench_compilers
from tests.tools import needs

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc and ELF files")

# Prints a hash of many kernels' results, and the size of the team that runs them.
COMPUTE = """
import hashlib, json, os, sys, warnings
import torch
torch.set_num_threads(3)
if sys.argv[1:] == ["no runtime"]:
    import kvboost.process
    kvboost.process.openmp_runtime = lambda: None
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    from kvboost.kernels import _native, cpu_kernels, native
native.cores_allowed = list
import numpy as np
from kvboost.kernels import Activation, AttentionParams, Layout, Segment
from tests.kernels.weights import FORMATS, random_quantized

torch.ones(1 << 20).exp()  # which starts torch's own threads
threads = len(os.listdir("/proc/self/task"))
torch.manual_seed(0)
kernels, x = cpu_kernels(), torch.randn(130, 512)
weights = [random_quantized(name, 130, 512) for name in FORMATS]
weights += [torch.randn(130, 512).to(kind) for kind in (torch.bfloat16, torch.half, torch.float)]
outputs = [kernels.linear(x[:n], kernels.pack(w, None)) for w in weights for n in (1, 5, 130)]
outputs += [kernels.activate(x, kind) for kind in Activation]
q, k, v = (torch.randn(1, heads, 300, 64) for heads in (4, 2, 2))
pool = torch.zeros(2, 2, 300, 64, dtype=torch.bfloat16)
layout = Layout([Segment(np.arange(300), np.arange(300))], 2, torch.device("cpu"))
outputs += [kernels.attend(q, k, v, pool, layout, AttentionParams(0.1, None)), pool.float()]

operations = kernels.probe(x[0], 1)
more_threads = len(os.listdir("/proc/self/task")) - threads
torch.set_num_threads(1)
print(json.dumps({
    "file": _native.__file__,
    "kernels": kernels.name,
    "bits": hashlib.sha256(b"".join(y.numpy().tobytes() for y in outputs)).hexdigest(),
    "team": operations / kernels.probe(x[0], 1),
    "more threads": more_threads,
    "warnings": [str(x.message) for x in caught],
}))
"""


def compute(*arguments, **environment):
    command = [sys.executable, "-c", COMPUTE, *arguments]
    environment = os.environ | {"OMP_WAIT_POLICY": "passive"} | environment
    return json.loads(subprocess.check_output(command, cwd=ROOT, env=environment, timeout=300))


@pytest.fixture(scope="module")
def installed():
    return compute()


@pytest.fixture(scope="module")
def by_clang(tmp_path_factory):
    needs("clang", shutil.which("clang"))
    return bench_compilers.build("clang", variants()[0], tmp_path_factory.mktemp("clang"))


def test_a_clang_build_links_no_openmp_and_gives_the_same_bits_on_torchs_threads(
    by_clang, installed
):
    result = compute(PYTHONPATH=str(by_clang))
    assert Path(result["file"]).is_relative_to(by_clang)
    linked = subprocess.check_output(
        ["readelf", "-W", "-d", "--dyn-syms", result["file"]], text=True
    )
    assert "libm.so" in linked
    assert not re.findall(r"lib[gi]?omp|GOMP_|omp_|__kmp", linked)
    assert (result["kernels"], result["team"], result["warnings"]) == (variants()[0], 3, [])
    assert (result["more threads"], result["bits"]) == (0, installed["bits"])


def test_the_kernels_follow_torch_to_llvms_runtime_which_macs_have(installed):
    needs("libomp", library := find_library("omp"))
    result = compute(LD_PRELOAD=library)
    assert (result["team"], result["more threads"], result["bits"]) == (3, 0, installed["bits"])


def test_without_a_runtime_the_kernels_run_on_one_thread_after_a_warning(installed):
    result = compute("no runtime")
    assert (result["team"], result["bits"]) == (1, installed["bits"])
    assert ["run on one thread" in warning for warning in result["warnings"]] == [True]


@pytest.fixture
def project(tmp_path):
    bench_compilers.copy_project(tmp_path)
    return tmp_path


def set_up(project, system="Linux", **environment):
    """Build in place, with the output hidden as under pip. Also return what the terminal shows."""
    terminal, device = pty.openpty()
    program = f"""
import os, platform, runpy, setuptools
os.open({os.ttyname(device)!r}, os.O_RDWR)  # which makes it this session's terminal
platform.system = lambda: {system!r}
runpy.run_path("setup.py", run_name="__main__")
"""
    command = [sys.executable, "-c", program, "build_ext", "--inplace"]
    settings = {"cwd": project, "env": os.environ | environment, "start_new_session": True}
    done = subprocess.run(command, capture_output=True, text=True, **settings)
    with open(terminal, "rb", 0) as shown, open(device, "wb", 0) as end:  # noqa: PTH123
        end.write(b".")
        return done, shown.read(4096).decode()


def status_of(project, monkeypatch):
    monkeypatch.setitem(sys.modules, build.EXTENSION, None)
    kernels = project / "src/kvboost/kernels"
    monkeypatch.setattr(build, "FAILURE_FILE", kernels / build.FAILURE_FILE.name)
    return build.native_status()


@pytest.mark.parametrize(
    ("system", "compiler", "reason"),
    [
        ("Linux", "false", "false exited with status 1); install gcc or clang"),
        ("Linux", "no-such-cc", "no-such-cc"),
        ("Darwin", "false", "xcode-select --install"),
        ("Windows", "gcc", "do not support Windows"),
    ],
)
def test_a_build_that_falls_back_says_why_then_and_later(
    project, monkeypatch, system, compiler, reason
):
    (stale := project / "src/kvboost/kernels/_native.abi3.so").touch()
    done, shown = set_up(project, system, CC=compiler)
    assert done.returncode == 0
    assert not stale.exists()
    for message in done.stderr, shown, status_of(project, monkeypatch):
        assert re.search(f"not built: .*{re.escape(reason)}", message)


def test_a_build_can_be_told_to_fail_instead(project):
    done, _ = set_up(project, CC="false", KVBOOST_REQUIRE_NATIVE="1")
    assert done.returncode == 1
    assert "were not built: the compiler failed" in done.stderr


def test_the_status_names_the_variants_or_what_is_wrong(project, monkeypatch):
    assert build.native_status() == f"built ({', '.join(variants())})"
    (project / "damaged.abi3.so").write_bytes(b"not a library")
    monkeypatch.syspath_prepend(project)
    monkeypatch.setattr(build, "EXTENSION", "damaged")
    assert re.match("not loadable: .*damaged.abi3.so.*reinstall", build.native_status())
    assert "never compiled" in status_of(project, monkeypatch)
