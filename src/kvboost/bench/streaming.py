"""Measures weight and KV offloading against a run without it, each in a new process."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from kvboost.api import KVBoost, client_of
from kvboost.bench.processes import drop_from_page_cache, in_new_process, peak_memory
from kvboost.model.loaders.checkpoint import hub_options
from kvboost.options import Options

NO_OFFLOADING = {"weight_budget": None, "kv_budget": None}
NO_SPECULATION = {"speculation": "off", "draft_model": None}


@dataclass(frozen=True)
class Scenario:
    """The model and request that every setting is measured on."""

    model: str
    prompt: list[int]
    new_tokens: int
    cold: bool  # whether to drop the weights from the OS page cache after each token


@dataclass(frozen=True)
class Outcome:
    """The speed and peak memory of one setting."""

    setting: str
    resident_layers: int
    streamed_layers: int
    load_seconds: float
    first_token_seconds: float
    tokens_per_sec: float
    peak_mb: float  # of the process; with CUDA, of the GPU
    token_ids: list[int]


def outcomes(
    scenario: Scenario, options: dict[str, Any], peers: list[str], report: Callable[[str], object]
) -> Iterator[Outcome]:
    """Yield the outcome of each setting: offloading, with speculation off and on, and `peers`."""
    options = Options.with_environment(options)
    runs: dict[str, tuple[Any, dict[str, Any]]] = {}
    if "resident" in peers:
        runs["resident"] = _run_kvboost, options | NO_OFFLOADING | NO_SPECULATION
    runs["speculation off"] = _run_kvboost, options | NO_SPECULATION
    if options.get("speculation") != "off":
        runs["speculation on"] = _run_kvboost, options
    if "accelerate" in peers:
        runs["Accelerate"] = _run_accelerate, options
    for name, (run, run_options) in runs.items():
        report(name)
        yield replace(in_new_process(run, scenario, run_options), setting=name)


def _run_kvboost(scenario: Scenario, options: dict[str, Any]) -> Outcome:
    """Load KVBoost with `options`, and measure one request."""
    start = time.perf_counter()
    engine = KVBoost.from_pretrained(scenario.model, **options)
    load_seconds, support = time.perf_counter() - start, engine.support
    streamer = getattr(client_of(engine).runner, "streamer", None)
    spill = getattr(streamer and streamer.transport, "spill", None)
    spills = [spill.file.fileno()] if spill and scenario.cold else []

    def drop_weights(_: int = 0) -> None:
        for descriptor in spills:
            drop_from_page_cache(descriptor)

    drop_weights()
    result = engine.generate(
        scenario.prompt, scenario.new_tokens, ignore_eos=True, on_token=drop_weights
    )
    layers = support.layers - support.streamed_layers, support.streamed_layers
    times = load_seconds, result.ttft_ms / 1000, result.tokens_per_sec
    return Outcome("", *layers, *times, _peak_mb(engine.device), result.token_ids)


def _run_accelerate(scenario: Scenario, options: dict[str, Any]) -> Outcome:
    """Measure one request with Accelerate's disk offload.

    It runs in the checkpoint's dtype, in which Accelerate maps the checkpoint's files directly.
    """
    resolved, start, times = Options.named(options), time.perf_counter(), []
    with ExitStack() as stack:
        model: Any = AutoModelForCausalLM.from_pretrained(
            scenario.model,
            device_map="auto",
            max_memory={"cpu": resolved.weight_budget},
            offload_folder=stack.enter_context(TemporaryDirectory(dir=resolved.spill_dir)),
            **hub_options(resolved),
        )
        load_seconds = time.perf_counter() - start
        files = _offloaded_files(model) if scenario.cold else ()
        descriptors = [stack.enter_context(path.open("rb")).fileno() for path in files]

        def on_token(_: Any = None, scores: Any = None) -> Any:
            """Record the time of a token, and drop the weights from the page cache if cold."""
            times.append(time.perf_counter())
            for descriptor in descriptors:
                drop_from_page_cache(descriptor)
            return scores

        on_token()
        generation = {
            "max_new_tokens": scenario.new_tokens,
            "do_sample": False,
            "eos_token_id": None,
        }
        ids = model.generate(
            torch.tensor([scenario.prompt]), logits_processor=[on_token], **generation
        )[0]
    layers = [next(layer.parameters()).is_meta for layer in model.get_decoder().layers]
    rate = (len(times) - 2) / max(1e-9, times[-1] - times[1])
    figures = load_seconds, times[1] - times[0], rate, peak_memory() / 1e6
    return Outcome(
        "", layers.count(False), sum(layers), *figures, ids[len(scenario.prompt) :].tolist()
    )


def _offloaded_files(model: Any) -> set[Path]:
    """Return the safetensors files from which Accelerate loads offloaded weights."""
    hooks = (getattr(module, "_hf_hook", None) for module in model.modules())
    maps = (
        weights for hook in hooks if (weights := getattr(hook, "weights_map", None)) is not None
    )
    index: Any = next((weights.dataset.index for weights in maps), {})
    return {
        Path(entry["safetensors_file"]) for entry in index.values() if "safetensors_file" in entry
    }


def _peak_mb(device: torch.device) -> float:
    """Return the peak memory in megabytes: of the GPU with CUDA, otherwise of the process."""
    return (
        torch.cuda.max_memory_allocated(device) if device.type == "cuda" else peak_memory()
    ) / 1e6
