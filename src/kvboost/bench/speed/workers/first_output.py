"""Runs a command, and prints the seconds until its first output and its peak memory in bytes.

A child's peak counts the memory of the process that started it, so that must be this small one.
"""

import resource
import subprocess
import sys
import time


def main() -> None:
    start = time.perf_counter()
    with subprocess.Popen(sys.argv[1:], stdout=subprocess.PIPE) as process:
        assert process.stdout
        process.stdout.read(1)
        seconds = time.perf_counter() - start
        process.stdout.read()
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    print(seconds, peak if sys.platform == "darwin" else 1024 * peak)
    sys.exit(process.returncode)


if __name__ == "__main__":
    main()
