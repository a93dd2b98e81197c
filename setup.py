"""Builds the C kernels once per instruction set. Everything else is in pyproject.toml."""

import os
import platform
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import BaseError, CCompilerError, CompileError

SOURCE = Path("src/kvboost/kernels/csrc")
FLAGS = ["-std=gnu11", "-O3", "-g0", "-ffp-contract=off", "-fvisibility=hidden"]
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
OPTIONAL = "avx2_vnni", "amx", "neon_dot"  # older compilers lack these instructions
FAILURE_FILE = "build_failure.txt"  # beside the extension; `kvboost.kernels.build` reads it


def target_machine():
    """Return the one architecture to build for, even under a universal2 Python on macOS."""
    named = set(os.environ.get("ARCHFLAGS", "").split()) - {"-arch"}
    return named.pop() if platform.system() == "Darwin" and len(named) == 1 else platform.machine()


MACHINE = target_machine()
# Given an -arch, setuptools drops those that Python was built with.
ARCH = ["-arch", MACHINE] if platform.system() == "Darwin" else []
VARIANTS = ARM_VARIANTS if MACHINE in ("aarch64", "arm64") else {"portable": []}
if MACHINE == "x86_64":
    VARIANTS |= X86_VARIANTS


class BuildVariants(build_ext):
    """Builds the extension, or else records why not, and the reference kernels serve."""

    user_options = [  # noqa: RUF012
        *build_ext.user_options,
        ("variants=", None, "the variants to build, separated by commas (default: all)"),
    ]

    def initialize_options(self):
        super().initialize_options()
        self.variants = ",".join(VARIANTS)

    def run(self):
        extension = Path(self.get_ext_fullpath(self.extensions[0].name))
        record = extension.with_name(FAILURE_FILE)
        record.unlink(missing_ok=True)
        if not (reason := self.try_to_build()):
            return
        if os.environ.get("KVBOOST_REQUIRE_NATIVE") == "1":
            raise CompileError(f"KVBoost's C kernels were not built: {reason}")
        extension.unlink(missing_ok=True)  # an earlier build may not match these sources
        self.extensions[0].optional = True
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(reason, encoding="utf-8")
        announce(
            f"WARNING: KVBoost's C kernels were not built: {reason}. "
            "On a CPU it will run on slower PyTorch ones."
        )

    def try_to_build(self):
        """Build the extension and return None, or return why it cannot be built."""
        if platform.system() == "Windows":
            return "they do not support Windows; WSL runs them"
        inplace = self.inplace
        try:
            super().run()
        except (BaseError, CCompilerError, OSError) as error:
            self.inplace = inplace  # which setuptools clears while it builds
            if not Path(sysconfig.get_path("include"), "Python.h").exists():
                return "Python.h is missing; install Python's headers (python3-dev) and reinstall"
            tools = "run `xcode-select --install`" if ARCH else "install gcc or clang"
            return (
                f"the compiler failed ({summary(error)}); {tools} and reinstall, "
                "with `pip install -v` to see its output"
            )
        return None

    def build_extension(self, ext):
        names = self.variants.split(",")
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = dict(zip(names, pool.map(self.compile_variant, names), strict=True))
        ext.extra_objects = [path for path in objects.values() if path]
        ext.define_macros += [
            (f"BUILT_{name}", f"&{name}" if objects.get(name) else "NULL") for name in VARIANTS
        ]
        self.force = True  # the compiler or the variants may differ, though no source does
        super().build_extension(ext)

    def compile_variant(self, name):
        try:
            return self.compiler.compile(
                [str(SOURCE / "variant.c")],
                output_dir=str(Path(self.build_temp, name)),
                macros=[("VARIANT", name)],
                extra_postargs=FLAGS + ARCH + VARIANTS[name],
            )[0]
        except CompileError:
            if name not in OPTIONAL:
                raise
            self.warn(f"this compiler cannot build the {name} kernels")
            return None


def summary(error):
    """Describe a compiler's failure without its whole command line."""
    cause = error.args[0] if error.args else error
    if hasattr(cause, "returncode"):
        return f"{cause.cmd[0]} exited with status {cause.returncode}"
    return str(error)


def announce(message):
    """Print a message, and also on the terminal, since installers hide a build's output."""
    print(message, file=sys.stderr)
    if not sys.stderr.isatty():
        terminal = Path("CONOUT$" if os.name == "nt" else "/dev/tty")
        with suppress(OSError), terminal.open("w") as file:
            print(f"\n{message}", file=file)


if __name__ == "__main__":  # the tests read the flags
    setup(
        ext_modules=[
            Extension(
                "kvboost.kernels._native",
                sources=[str(SOURCE / "module.c")],
                depends=sorted(str(path) for path in SOURCE.iterdir()),
                extra_compile_args=["-fvisibility=hidden", *ARCH],
                extra_link_args=ARCH,
                libraries=["m"],
                define_macros=[("Py_LIMITED_API", "0x030B0000")],
                py_limited_api=True,
            )
        ],
        cmdclass={"build_ext": BuildVariants},
        options={"bdist_wheel": {"py_limited_api": "cp311"}},
    )
