"""Runs a command, and prints the seconds until its first output and its peak memory in bytes.

A child's peak counts the memory of the process that started it, so that must be this small one.
"""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

SAMPLE_SECONDS = 0.02

if sys.platform == "win32":
    import psutil

    def peak_memory(process: "subprocess.Popen[bytes]") -> int:
        """Sample the peak until the process ends. A venv's Python runs the real one as a child."""
        peak = 0
        while process.poll() is None:
            with suppress(psutil.Error):
                for child in psutil.Process().children(recursive=True):
                    peak = max(peak, child.memory_info().peak_wset)
            time.sleep(SAMPLE_SECONDS)
        return peak

else:
    import resource

    def peak_memory(process: "subprocess.Popen[bytes]") -> int:
        """Wait for the process to end, and return its peak."""
        process.wait()
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
        return peak if sys.platform == "darwin" else 1024 * peak


def main() -> None:
    start = time.perf_counter()
    with (
        subprocess.Popen(sys.argv[1:], stdout=subprocess.PIPE) as process,
        ThreadPoolExecutor(1) as thread,
    ):
        assert process.stdout
        peak = thread.submit(peak_memory, process)
        process.stdout.read(1)
        seconds = time.perf_counter() - start
        process.stdout.read()
    print(seconds, peak.result())
    sys.exit(process.returncode)


if __name__ == "__main__":
    main()
