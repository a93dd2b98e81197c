"""Measures new processes: the time from their start to one token, and their peak memory."""

import os
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from kvboost.bench.speed.comparison import Report
from kvboost.bench.speed.worker import SCRIPTS, last_line
from kvboost.errors import ModelError
from kvboost.option_fields import variable_of

IMPORTS, SHORT_PROMPT = "imports alone", "The capital of France is"
IMPORT_SCRIPT = "import torch; from transformers import LlamaForCausalLM; print(flush=True)"
LLAMA_SCRIPT = (
    "import sys, llama_cpp; _, file, threads, prompt = sys.argv; n = int(threads); "
    "model = llama_cpp.Llama(file, n_threads=n, n_threads_batch=n, verbose=False); "
    "print(model(prompt, max_tokens=1)['choices'][0]['text'], flush=True)"
)


@dataclass(frozen=True)
class Start:
    """The medians for one command."""

    command: str
    seconds: float  # until its first output
    over_imports: float  # as a multiple of the time to import torch and a model class
    peak_megabytes: float


def starts(
    model: str,
    options: Mapping[str, Any],
    document: str,
    llama: tuple[Path, int] | None,
    rounds: int,
    report: Report,
) -> list[Start]:
    """Time the imports, `kvboost generate`, and llama.cpp if it is given a file and threads.

    The caller has loaded the model, so none of these is its first start, and its files are cached.
    """
    generate = ["-m", "kvboost", "generate", "--model", model, "--max-new-tokens", "1"]
    commands = {IMPORTS: ["-c", IMPORT_SCRIPT], "KVBoost": [*generate, SHORT_PROMPT]}
    if llama:
        commands["llama.cpp"] = ["-c", LLAMA_SCRIPT, *map(str, llama), SHORT_PROMPT]
    # The document adds a prefill, which the `race` part times. One round gives its memory.
    once = {"KVBoost, on the document": [*generate, document]}
    environment = os.environ | {variable_of(k): str(v) for k, v in options.items()}
    runs: dict[str, list[tuple[float, float]]] = {name: [] for name in commands | once}
    for number in range(rounds):
        for name, arguments in (commands if number else commands | once).items():
            report(f"start-up, round {number + 1} of {rounds}: {name}", number / rounds)
            runs[name].append(first_output(name, arguments, environment))
    medians = {name: [median(x) for x in zip(*each, strict=True)] for name, each in runs.items()}
    return [
        Start(name, seconds, seconds / medians[IMPORTS][0], peak / 1e6)
        for name, (seconds, peak) in medians.items()
    ]


def first_output(
    name: str, arguments: list[str], environment: Mapping[str, str]
) -> tuple[float, float]:
    """Run Python, and return the seconds until its first output and its peak memory in bytes."""
    command = [sys.executable, str(SCRIPTS / "first_output.py"), sys.executable, *arguments]
    done = subprocess.run(command, capture_output=True, env=environment, stdin=subprocess.DEVNULL)
    if done.returncode:
        raise ModelError(f"{name} failed in a new process: {last_line(done.stderr)}")
    seconds, peak = map(float, done.stdout.split())
    return seconds, peak
