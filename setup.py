"""Builds the C kernels once per instruction set. Everything else is in pyproject.toml."""

import platform
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCE = Path("src/kvboost/kernels/csrc")
FLAGS = ["-std=gnu11", "-O3", "-g0", "-fopenmp", "-ffp-contract=off", "-fvisibility=hidden"]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq"]
VARIANTS = {"neon" if platform.machine() in ("aarch64", "arm64") else "portable": []}
if platform.machine() == "x86_64":
    VARIANTS |= {"avx2": AVX2, "avx512": AVX512, "avx512_bf16": [*AVX512, "-mavx512bf16"]}


class BuildVariants(build_ext):
    def build_extension(self, ext):
        ext.extra_objects = [
            self.compiler.compile(
                [str(SOURCE / "variant.c")],
                output_dir=str(Path(self.build_temp, name)),
                macros=[("VARIANT", name)],
                extra_postargs=FLAGS + flags,
            )[0]
            for name, flags in VARIANTS.items()
        ]
        super().build_extension(ext)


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
                optional=True,  # without a compiler, the PyTorch twins serve
            )
        ],
        cmdclass={"build_ext": BuildVariants},
        options={"bdist_wheel": {"py_limited_api": "cp311"}},
    )
