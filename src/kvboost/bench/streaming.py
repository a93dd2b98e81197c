"""A model or a context that does not fit, against the same when it does. Each is a new process."""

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
from kvboost.bench.processes import forget_pages, in_new_process, peak_memory
from kvboost.options import Options

UNBUDGETED = {"weight_budget": None, "kv_budget": None}
UNGUESSED = {"speculation": "off", "draft_model": None}


@dataclass(frozen=True)
class Trial:
    model: str
    prompt: list[int]
    new_tokens: int
    cold: bool  # the weights leave the system's file cache after each token


@dataclass(frozen=True)
class Outcome:
    setting: str
    resident_layers: int
    streamed_layers: int
    load_seconds: float
    first_token_seconds: float
    tokens_per_sec: float
    peak_mb: float  # of the process; with CUDA, of the card
    token_ids: list[int]


def outcomes(
    trial: Trial, options: dict[str, Any], peers: list[str], report: Callable[[str], object]
) -> Iterator[Outcome]:
    runs: dict[str, tuple[Any, dict[str, Any]]] = {}
    if "resident" in peers:
        runs["resident"] = _ours, options | UNBUDGETED | UNGUESSED
    runs["speculation off"] = _ours, options | UNGUESSED
    if options.get("speculation") != "off":
        runs["speculation on"] = _ours, options
    if "accelerate" in peers:
        runs["Accelerate"] = _accelerate, options
    for name, (run, own) in runs.items():
        report(name)
        yield replace(in_new_process(run, trial, own), setting=name)


def _ours(trial: Trial, options: dict[str, Any]) -> Outcome:
    start = time.perf_counter()
    engine = KVBoost.from_pretrained(trial.model, **options)
    loaded, support = time.perf_counter() - start, engine.support
    streamer = getattr(client_of(engine).runner, "streamer", None)
    spill = getattr(streamer and streamer.transport, "spill", None)
    spills = [spill.file.fileno()] if spill and trial.cold else []

    def cool(_: int = 0) -> None:
        for descriptor in spills:
            forget_pages(descriptor)

    cool()
    result = engine.generate(trial.prompt, trial.new_tokens, ignore_eos=True, on_token=cool)
    layers = support.layers - support.streamed_layers, support.streamed_layers
    times = loaded, result.ttft_ms / 1000, result.tokens_per_sec
    return Outcome("", *layers, *times, _peak(engine.device), result.token_ids)


def _accelerate(trial: Trial, options: dict[str, Any]) -> Outcome:
    """Its disk offload, in the checkpoint's dtype, in which it maps the files as they are."""
    start, times = time.perf_counter(), []
    with ExitStack() as stack:
        model: Any = AutoModelForCausalLM.from_pretrained(
            trial.model,
            device_map="auto",
            max_memory={"cpu": Options.resolve(options).weight_budget},
            offload_folder=stack.enter_context(TemporaryDirectory(dir=options.get("spill_dir"))),
        )
        loaded, files = time.perf_counter() - start, _offloaded_files(model) if trial.cold else ()
        descriptors = [stack.enter_context(path.open("rb")).fileno() for path in files]

        def note(_: Any = None, scores: Any = None) -> Any:
            times.append(time.perf_counter())
            for descriptor in descriptors:
                forget_pages(descriptor)
            return scores

        note()
        asked = {"max_new_tokens": trial.new_tokens, "do_sample": False, "eos_token_id": None}
        ids = model.generate(torch.tensor([trial.prompt]), logits_processor=[note], **asked)[0]
    layers = [next(each.parameters()).is_meta for each in model.get_decoder().layers]
    rate = (len(times) - 2) / max(1e-9, times[-1] - times[1])
    figures = loaded, times[1] - times[0], rate, peak_memory() / 1e6
    return Outcome(
        "", layers.count(False), sum(layers), *figures, ids[len(trial.prompt) :].tolist()
    )


def _offloaded_files(model: Any) -> set[Path]:
    hooks = (getattr(module, "_hf_hook", None) for module in model.modules())
    maps = (each for hook in hooks if (each := getattr(hook, "weights_map", None)) is not None)
    index: Any = next((each.dataset.index for each in maps), {})
    return {
        Path(entry["safetensors_file"]) for entry in index.values() if "safetensors_file" in entry
    }


def _peak(device: torch.device) -> float:
    return (
        torch.cuda.max_memory_allocated(device) if device.type == "cuda" else peak_memory()
    ) / 1e6
