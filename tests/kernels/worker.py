"""A replacement for the extension that runs its C in another process, emulated or sanitized.

Every field of a job is eight bytes. A field that is an address is sent with its whole buffer.
"""

import ctypes
import os
import re
import runpy
import struct
import subprocess
from functools import partial
from pathlib import Path

import torch

from kvboost import kernels

SOURCE = Path(kernels.__file__).parent / "csrc"
KERNELS = re.findall(r"DO\((\w+),", (SOURCE / "kernels.h").read_text())
TABLE, MATRIX_FIELDS = -2, 6  # as in worker.c and kernels.h

BUILD = runpy.run_path(str(Path(__file__).parents[2] / "setup.py"))
FLAGS, ARM, X86 = BUILD["FLAGS"], BUILD["ARM_VARIANTS"], BUILD["X86_VARIANTS"]
# Unrolling and forced inlining only make the kernels fast, and take most of the compiler's time.
QUICK_BUILD = ["-O1", "-DUNROLL=", "-Dalways_inline=unused"]
SANITIZED = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
ARM_COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"
# LeakSanitizer needs ptrace, which containers may forbid. The quarantine outlasts any one job.
SETTINGS = {"ASAN_OPTIONS": "detect_leaks=0:quarantine_size_mb=32", "OMP_WAIT_POLICY": "passive"}


def build(variant, emulated, program):
    on_qemu = emulated and variant in ARM
    compiler, extra_flags = (ARM_COMPILER, ["-static"]) if on_qemu else ("gcc", SANITIZED)
    target = (ARM | X86).get(variant, [])
    if emulated and not on_qemu:  # define what each flag would, and supply the intrinsics in C
        target = [f"-D__{flag[2:].upper().replace('-', '_')}__" for flag in target]
        target += [f"-I{Path(__file__).parent / 'emulated'}", "-Wno-psabi"]
    if emulated and variant != "neon":
        target = [*target, "-DONLY_LINEAR"]
    flags = [*FLAGS, *QUICK_BUILD, "-fopenmp", *extra_flags, *target, f"-DVARIANT={variant}"]
    unfinished = program.with_suffix(f".{os.getpid()}")  # another test process may build it too
    files = [f"-I{SOURCE}", Path(__file__).with_suffix(".c"), "-o", unfinished, "-lm"]
    subprocess.run([compiler, *flags, *files], check=True)
    unfinished.replace(program)


class Worker:
    """One variant's process. It keeps no state between jobs, so it serves many tests."""

    def __init__(self, variant, emulated, folder):
        program = folder / f"{variant}-{'emulated' if emulated else 'sanitized'}"
        if not program.exists():
            build(variant, emulated, program)
        self.variants = lambda: [variant]
        self._command = [EMULATOR] * (emulated and variant in ARM) + [program]
        self._process, self._buffers = None, {}
        for number, name in enumerate(KERNELS):
            setattr(self, name, partial(self._call, number))

    def install(self, monkeypatch):
        data_ptr, self._buffers = torch.Tensor.data_ptr, {}

        def recording_data_ptr(tensor):
            storage = tensor.untyped_storage()
            self._buffers[storage.data_ptr()] = storage
            return data_ptr(tensor)

        monkeypatch.setattr(torch.Tensor, "data_ptr", recording_data_ptr)
        monkeypatch.setattr("kvboost.kernels.native._native", self)
        monkeypatch.setattr("kvboost.kernels.layer._native", self)
        monkeypatch.setattr("kvboost.kernels.experts._native", self)

    def close(self):
        if self._process:
            self._process.kill()
            self._process.communicate()
            self._process = None

    def _call(self, kernel, _variant, threads, *fields):
        sent, words, table, table_address = {}, b"", [], None
        # A table of matrices holds addresses too.
        if KERNELS[kernel] in ("linear", "mix_experts") and fields[-1]:
            table_address = fields[-3]
            table = [*(ctypes.c_int64 * (MATRIX_FIELDS * fields[-1])).from_address(table_address)]
        for field in [*fields, *table]:
            if field == table_address:
                words += struct.pack("qq", TABLE, 0)
                continue
            if isinstance(field, float):
                words += struct.pack("qf4x", -1, field)
                continue
            buffer, offset = -1, field
            for start, storage in self._buffers.items():
                if start <= field < start + storage.nbytes():
                    sent[start] = storage.nbytes()
                    buffer, offset = list(sent).index(start), field - start
            words += struct.pack("qq", buffer, offset)
        header = struct.pack("5q", kernel, threads, len(sent), len(fields), len(table))
        try:
            self._exchange(header, sent, words)
        except BaseException:
            self.close()  # the next job gets a fresh process
            raise

    def _exchange(self, header, buffers, words):
        if not self._process:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            self._process = subprocess.Popen(self._command, env=os.environ | SETTINGS, **pipes)
        to, back = self._process.stdin, self._process.stdout
        to.write(header)
        for start, size in buffers.items():
            to.write(struct.pack("q", size) + ctypes.string_at(start, size))
        to.write(words)
        to.flush()
        for start, size in buffers.items():
            data = back.read(size)
            assert len(data) == size, "the kernel died; its report is on standard error"
            ctypes.memmove(start, data, size)
