"""Builds the C kernels once per instruction set. Everything else is in pyproject.toml."""

import os
import platform
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

SOURCE = Path("src/kvboost/kernels/csrc")
FLAGS = ["-std=gnu11", "-O3", "-g0", "-fopenmp", "-ffp-contract=off", "-fvisibility=hidden"]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq"]
VNNI = [*AVX512, "-mavx512vnni"]
ARM_VARIANTS = {"neon": [], "neon_dot": ["-march=armv8.2-a+dotprod"]}
X86_VARIANTS = {
    "avx2": AVX2,
    "avx2_vnni": [*AVX2, "-mavxvnni"],
    "avx512": AVX512,
    "avx512_vnni": VNNI,
    "avx512_bf16": [*VNNI, "-mavx512bf16"],
    "amx": [*VNNI, "-mamx-tile", "-mamx-int8", "-mamx-bf16"],
}
VARIANTS = ARM_VARIANTS if platform.machine() in ("aarch64", "arm64") else {"portable": []}
if platform.machine() == "x86_64":
    VARIANTS |= X86_VARIANTS
OPTIONAL = "avx2_vnni", "amx", "neon_dot"  # older compilers lack these instructions


class BuildVariants(build_ext):
    def build_extension(self, ext):
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = dict(zip(VARIANTS, pool.map(self.compile_variant, VARIANTS), strict=True))
        ext.extra_objects = [path for path in objects.values() if path]
        ext.define_macros += [(f"HAS_{name}", "1") for name, path in objects.items() if path]
        super().build_extension(ext)

    def compile_variant(self, name):
        try:
            return self.compiler.compile(
                [str(SOURCE / "variant.c")],
                output_dir=str(Path(self.build_temp, name)),
                macros=[("VARIANT", name)],
                extra_postargs=FLAGS + VARIANTS[name],
            )[0]
        except CompileError:
            if name not in OPTIONAL:
                raise
            self.warn(f"this compiler cannot build the {name} kernels")
            return None


if __name__ == "__main__":  # the tests read the flags
    setup(
        ext_modules=[
            Extension(
                "kvboost.kernels._native",
                sources=[str(SOURCE / "module.c")],
                depends=sorted(str(path) for path in SOURCE.iterdir()),
                extra_link_args=["-fopenmp"],
                libraries=["m"],
                define_macros=[("Py_LIMITED_API", "0x030B0000")],
                py_limited_api=True,
                optional=True,  # without a compiler, the reference kernels serve
            )
        ],
        cmdclass={"build_ext": BuildVariants},
        options={"bdist_wheel": {"py_limited_api": "cp311"}},
    )
