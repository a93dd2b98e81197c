"""Checks KVBoost on a GPU with no network, and writes a report. `make test-gpu` runs it.

Every part runs in a process of its own, so that one failure leaves the others in the report.
Arguments that are not listed are passed to `kvboost bench`.
"""

import argparse
import json
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

LONG_PROMPT_TOKENS = 16_000
BANDWIDTH_BYTES = 1 << 30
TIMEOUT = 3600  # seconds, for each part
MAX_LINES = 150  # of a command's output


class Report:
    def __init__(self, path: Path) -> None:
        self._path, self.failures = path, []
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("# KVBoost GPU report\n", "utf-8")

    def add(self, title: str, text: str) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(f"\n## {title}\n\n````\n{text.strip()}\n````\n")

    def run(self, title: str, *command: str, expected: str = "") -> str | None:
        """Run a Python module, and return its output if it succeeds and matches `expected`."""
        print(f"{title} ...", flush=True)
        start = time.perf_counter()
        try:
            result = subprocess.run(
                [sys.executable, "-m", *command], capture_output=True, text=True, timeout=TIMEOUT
            )
        except subprocess.TimeoutExpired:
            result = subprocess.CompletedProcess(command, 1, "", f"no result after {TIMEOUT} s")
        passed = not result.returncode and re.search(expected, result.stdout)
        output = result.stderr if passed and "--json" in command else result.stdout + result.stderr
        lines = [f"python -m {shlex.join(command)}", *output.splitlines()[-MAX_LINES:]]
        outcome = f"{'passed' if passed else 'FAILED'} in {time.perf_counter() - start:.0f} s"
        self.add(f"{title}: {outcome}", "\n".join(lines))
        if not passed:
            self.failures.append(title)
        return result.stdout if passed else None

    def race(self, title: str, *flags: str) -> dict[str, Any]:
        """Run the benchmark against `transformers`, and return its outcomes by workload."""
        command = "kvboost", "bench", "--part", "race", "--json", *flags
        outcomes = json.loads(self.run(title, *command) or "{}").get("race", [])
        lines = [
            f"{x['workload']:9} {x['prompt_tokens']:6} tokens, {x['reused']:4.0%} reused: "
            + "; ".join(
                f"{y['name']} {y['median']:.2f} ms" for y in (x["kvboost"], *x["peers"].values())
            )
            for x in outcomes
        ]
        if lines:
            self.add(
                f"{title}: TTFT, or the time of a token for decode and batch", "\n".join(lines)
            )
        return {outcome["workload"]: outcome for outcome in outcomes}


def read_bandwidth(device: str) -> float:
    """Return the bytes a second at which the device sums a large tensor."""
    import torch

    from kvboost.kernels.devices import seconds_of

    data = torch.ones(BANDWIDTH_BYTES // 4, device=device)
    return BANDWIDTH_BYTES / min(seconds_of(data.sum, data.device) for _ in range(10))


def weight_bytes(model: str) -> int:
    from transformers.utils import cached_file

    folder = Path(cached_file(model, "config.json")).parent
    return sum(file.stat().st_size for file in folder.glob("*.safetensors"))


def summary(
    short: dict[str, Any], eager: dict[str, Any], long: dict[str, Any], least_ms: float | None
) -> str:
    """Compare the races with each other. `least_ms` is the time of reading the weights once."""
    lines = []
    if decode := short.get("decode", {}).get("kvboost", {}).get("median"):
        if least_ms:
            lines.append(f"decoding reaches {least_ms / decode:.0%} of the measured read bandwidth")
        if "decode" in eager:
            gain = eager["decode"]["kvboost"]["median"] / decode
            lines.append(f"decoding is {gain:.2f} times as fast with CUDA graphs as without")
    no_cache = long.get("cold", {}).get("peers", {}).get("transformers")
    for name in [name for name in ("document", "rag") if name in long and no_cache]:
        gain, tokens = (
            no_cache["median"] / long[name]["kvboost"]["median"],
            long[name]["prompt_tokens"],
        )
        lines.append(
            f"{name}, {tokens} tokens: {gain:.1f} times as fast as transformers with no cache"
        )
    return "\n".join(lines) or "no race finished"


def main() -> int:
    from kvboost.bench.prose import PASSAGE_TOKENS

    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", required=True, help="A folder, or a name in the Hub's cache.")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--output", type=Path, default=Path("build/gpu-report.md"))
    parser.add_argument("--tests", default="tests/gpu tests/model/test_parallel.py")
    arguments, bench_flags = parser.parse_known_args()
    report, device = Report(arguments.output), arguments.device

    # The tests alone would pass on Triton's interpreter if the device were missing.
    if report.run("Installation", "kvboost", "doctor", "--device", device) is not None:
        engine = "--model", arguments.model, "--device", device
        # A graph that fails its check is only a warning, so doctor must say that there are some.
        graphs = "" if device == "cpu" else r"cuda graphs +\d+ shapes"
        title = "The model, with each graph checked against an eager pass"
        report.run(title, "kvboost", "doctor", *engine, expected=graphs)
        peer, passages = ("--peer", "transformers"), str(LONG_PROMPT_TOKENS // PASSAGE_TOKENS)
        short = report.race("Race", *engine, *peer, *bench_flags)
        without_graphs = "--peer", "none", "--workload", "decode", "--no-cuda-graphs"
        eager = report.race("Race without graphs", *engine, *without_graphs, *bench_flags)
        workloads = (f"--workload={name}" for name in ("cold", "document", "rag"))
        long = report.race(
            "Long race", *engine, *peer, *workloads, "--passages", passages, *bench_flags
        )
        least_ms = None
        if device != "cpu" and short:
            least_ms = 1000 * weight_bytes(arguments.model) / read_bandwidth(device)
        report.add("Summary", summary(short, eager, long, least_ms))
        tests = "pytest", "-q", "-ra", "--tb=short", *arguments.tests.split()
        report.run("Kernels, graphs and sampling", *tests)
    print(f"Failed: {', '.join(report.failures)}" if report.failures else "Everything passed.")
    print(f"The report is {arguments.output}")
    return bool(report.failures)


if __name__ == "__main__":
    sys.exit(main())
