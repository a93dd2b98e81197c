"""Compares the speed of the C kernels as two compilers build them, on random weights.

Run `python -m scripts.bench_compilers gcc clang` from the project's root. `gcc@COMMIT` builds an
earlier commit. Each build runs in a process of its own, and their rounds alternate.
"""

import argparse
import hashlib
import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

ROOT = Path(__file__).parents[1]
PROMPT_TOKENS, OUTPUT_TOKENS = 512, 32
SETTLE_SECONDS = 0.1  # for the other process's threads to stop spinning


def copy_project(folder: Path, commit: str = "") -> None:
    """Copy what a build needs from the working tree, or else from a commit."""
    files = "setup.py", "pyproject.toml", "README.md", "LICENSE"
    if commit:
        archive = subprocess.check_output(["git", "archive", commit, "src", *files], cwd=ROOT)
        subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    else:
        built = shutil.ignore_patterns("*.so", "*.egg-info", "build_failure.txt")
        shutil.copytree(ROOT / "src", folder / "src", ignore=built)
        for name in files:
            shutil.copy(ROOT / name, folder)


def build(compiler: str, variant: str, folder: Path, commit: str = "") -> Path:
    """Build a copy of the package in `folder`, and return the folder to import it from."""
    copy_project(folder, commit)
    command = [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"]
    command += [] if commit else ["--variants", variant]  # which older commits lack
    environment = os.environ | {"CC": compiler, "KVBOOST_REQUIRE_NATIVE": "1"}
    subprocess.run(command, cwd=folder, env=environment, stdout=sys.stderr, check=True)
    return folder / "src"


def engine_with(weights: str) -> Any:
    """Return an engine for four layers of Llama 3.2 1B's shape, in bf16 or a GGUF type."""
    import torch

    from kvboost import KVBoost
    from kvboost.model.loaders.gguf_weights import GgufBlocks
    from scripts.bench_shapes import LLAMA, random_model
    from tests.kernels.weights import random_blocks
    from tests.models import byte_tokenizer

    torch.manual_seed(0)
    model = random_model(LLAMA)
    for name, module in [*model.named_modules()] if weights != "bf16" else []:
        if isinstance(module, torch.nn.Linear):
            blocks = random_blocks(weights, *module.weight.shape)
            model.set_submodule(name, GgufBlocks(weights, blocks))
    options: dict[str, Any] = {"speculation": "off", "max_cache_bytes": "500MB", "consume": True}
    return KVBoost(model, byte_tokenizer(), **options)


def serve_rounds() -> None:
    """For each seed on standard input, print the tokens a second and a hash of the logits."""
    from tests.models import text

    engines = {weights: engine_with(weights) for weights in ("bf16", "Q4_K")}
    for line in sys.stdin:
        prompt, rates, logits = text(int(line), PROMPT_TOKENS), {}, hashlib.sha256()
        for weights, engine in engines.items():
            if engine.kernels != os.environ["KVBOOST_KERNELS"]:
                sys.exit(f"this build runs on the {engine.kernels} kernels")
            result = engine.generate(prompt, OUTPUT_TOKENS, ignore_eos=True)
            rates[f"{weights} prefill"] = 1000 * PROMPT_TOKENS / result.ttft_ms
            rates[f"{weights} decode"] = result.tokens_per_sec
            logits.update(result.first_token_logits.numpy().tobytes())
        print(json.dumps({"rates": rates, "logits": logits.hexdigest()}), flush=True)


def start(name: str, variant: str, stack: ExitStack) -> "subprocess.Popen[str]":
    compiler, _, commit = name.partition("@")
    source = build(compiler, variant, Path(stack.enter_context(TemporaryDirectory())), commit)
    process = subprocess.Popen(
        [sys.executable, "-c", "from scripts.bench_compilers import *; serve_rounds()"],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": str(source), "KVBOOST_KERNELS": variant},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    return stack.enter_context(process)


def run_round(process: "subprocess.Popen[str]", seed: int) -> Any:
    assert process.stdout
    time.sleep(SETTLE_SECONDS)
    print(seed, file=process.stdin, flush=True)
    return json.loads(process.stdout.readline() or sys.exit("a build failed to run"))


def main() -> None:
    from kvboost.kernels.native import variants

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("builds", nargs=2, metavar="COMPILER[@COMMIT]")
    parser.add_argument("--variant", choices=variants(), default=variants()[0])
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    with ExitStack() as stack:
        processes = [start(name, arguments.variant, stack) for name in arguments.builds]
        rounds = []
        for seed in range(1 + arguments.rounds):
            order = (0, 1) if seed % 2 else (1, 0)
            results = {side: run_round(processes[side], seed) for side in order}
            rounds += [(results[0], results[1])] if seed else []  # the first one warms up
    first, second = arguments.builds
    print(f"| {arguments.variant}, tokens/s | {first} | {second} | ratio | its range |")
    print("|---|--:|--:|--:|--:|")
    for row in rounds[0][0]["rates"]:
        rates = [f"{median(x[side]['rates'][row] for x in rounds):.1f}" for side in (0, 1)]
        ratios = [b["rates"][row] / a["rates"][row] for a, b in rounds]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print("|", " | ".join([row, *rates, f"{median(ratios):.2f}", spread]), "|")
    if any(a["logits"] != b["logits"] for a, b in rounds):
        sys.exit("The logits differ.")
    print("\nThe logits are the same, bit for bit.")


if __name__ == "__main__":
    main()
