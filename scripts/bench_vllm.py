"""Compares the TTFT of vLLM with the connector, and with its own prefix cache, over HTTP.

Run `python -m scripts.bench_vllm` from the project's root, after `make test-vllm`.
"""

import argparse
import time
from contextlib import ExitStack
from statistics import median

from transformers import AutoTokenizer

from kvboost.bench.speed.plan import Plan
from kvboost.bench.speed.vllm_peer import BLOCK_TOKENS, preloads
from kvboost.bench.speed.workloads import Workload, workloads
from kvboost.kernels import cpu_kernels
from tests.integrations.vllm.server import ENVIRONMENT, Vllm, with_connector

NAMES = "cold", "document", "header", "rag"


def run_round(server: Vllm, planned: list[Workload], salt: str) -> dict[str, float]:
    """Return each workload's seconds. A new salt empties both kinds of cache alike."""
    seconds, sent = {}, set()
    for workload in planned:
        for text in (text for text in workload.seen if text not in sent):
            server.complete(text, salt=salt)
        start = time.perf_counter()
        server.complete(workload.prompts[0], salt=salt)
        seconds[workload.name] = time.perf_counter() - start
        sent |= {*workload.seen, *workload.prompts}
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--eager", action="store_true", help="Do not let vLLM compile the model.")
    arguments = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    planned = [x for x in workloads(tokenizer, Plan.passages) if x.name in NAMES]
    flags = "--dtype", "bfloat16", "--max-model-len", 4096, "--block-size", BLOCK_TOKENS
    flags += "--kv-cache-memory-bytes", 1 << 30, *["--enforce-eager"] * arguments.eager
    environment = {
        "LD_PRELOAD": preloads(ENVIRONMENT / "bin" / "python"),
        "OMP_NUM_THREADS": str(cpu_kernels().threads),
        "KMP_BLOCKTIME": "5",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # a scheduler apart from its worker would spin
    }
    with ExitStack() as stack:
        plain, ours = (
            stack.enter_context(Vllm(arguments.model, *flags, *more, **environment))
            for more in (["--enable-prefix-caching"], with_connector(max_cache_bytes="1GB"))
        )
        rounds: dict[Vllm, list[dict[str, float]]] = {plain: [], ours: []}
        for number in range(1 + arguments.rounds):  # the first one warms up
            for server, other in (plain, ours), (ours, plain):
                with other.paused():
                    rounds[server].append(run_round(server, planned, f"round {number}"))
    print("| workload | vLLM's prefix cache | the connector | speed-up | its range |")
    print("|---|--:|--:|--:|--:|")
    for name in NAMES:
        theirs, own = ([each[name] for each in rounds[server][1:]] for server in (plain, ours))
        ratios = [a / b for a, b in zip(theirs, own, strict=True)]
        times = f"{1000 * median(theirs):,.0f} ms | {1000 * median(own):,.0f} ms"
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"| `{name}` | {times} | {median(ratios):.2f} | {spread} |")


if __name__ == "__main__":
    main()
