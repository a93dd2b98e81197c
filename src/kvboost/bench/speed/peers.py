"""Loads the peer engines that can run a model on this machine."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import mean
from typing import Any

import torch

from kvboost.api import KVBoost, client_of
from kvboost.bench import prose
from kvboost.bench.speed import openvino_peer, vllm_peer
from kvboost.bench.speed.comparison import Report
from kvboost.bench.speed.engines import EngineUnderTest, PeerError
from kvboost.bench.speed.huggingface import transformers_peers
from kvboost.bench.speed.plan import Plan
from kvboost.bench.speed.worker import WorkerPeer, WorkerSpec
from kvboost.errors import ModelError
from kvboost.extras import has_extra, how_to_install
from kvboost.model import gguf_path, load_model
from kvboost.model.loaders.source import folder_of
from kvboost.options import Options

CHECKED_TOKENS = 8
# By KVBoost's logprobs, a peer's greedy tokens may trail the likeliest by this many nats, on
# average. Quantization costs a few tenths, and a wrong model about ten.
MAX_REGRET = 2.0


@dataclass
class PeerNotes:
    """What a run learns about its peers, besides their times."""

    versions: dict[str, str] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)  # the error of each peer or setting


def why_left_out(peer: str, name: str, engine: KVBoost, plan: Plan) -> str | None:
    """Return the reason why `peer` cannot be compared on this model, or None if it can."""
    is_gguf = gguf_path(name, engine.options) is not None
    if peer == "llama.cpp":
        if not has_extra("llama"):
            return f"it is not installed: run {how_to_install('llama')}"
        from kvboost.bench.speed.gguf_file import can_write

        has_file = is_gguf or can_write(client_of(engine).runner.config)
        if engine.device.type != "cpu" or not has_file:
            return "it is compared only on a CPU, with GGUF files and plain Llama models"
    elif peer != "transformers" and engine.device.type != "cpu":
        return "it is compared only on a CPU"
    elif is_gguf and peer != "openvino":
        return "it has no CPU kernels for a GGUF file's weights"
    elif is_gguf and not plan.source_model:
        return "it needs the checkpoint that the GGUF file was made from: give --source-model"
    return None


def source_options(options: Options) -> Options:
    """Return the options that load the 16-bit checkpoint behind a quantized model."""
    return replace(options, gguf_file=None, revision=None, weight_budget=None)


@contextmanager
def load_peers(
    name: str, engine: KVBoost, plan: Plan, longest: int, notes: PeerNotes, report: Report
) -> Iterator[list[EngineUnderTest]]:
    """Yield every setting of the plan's peer engines, on as many threads as `engine`.

    No sequence will have more than `longest` tokens. A peer that fails goes into `notes`.
    """

    def load(dtype: str | None) -> Any:
        return load_model(name, replace(engine.options, dtype=dtype))

    peers: list[EngineUnderTest] = []
    families = [peer for peer in plan.peers if not why_left_out(peer, name, engine, plan)]
    threads = client_of(engine).runner.kernels.threads
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)  # PyTorch ignores a container's CPU quota
        if "llama.cpp" in families:
            from kvboost.bench.speed.llama import llama_peers

            model = gguf_path(name, engine.options) or load(None)
            try:
                peers += stack.enter_context(llama_peers(model, engine.tokenizer, threads))
            except PeerError as error:
                notes.failures["llama.cpp"] = str(error)
        if "transformers" in families:
            models = [load(dtype).to(engine.device) for dtype in ("bfloat16", "float32")]
            peers += transformers_peers(models, engine.tokenizer)
        for spec in _worker_specs(families, name, engine, plan, longest, notes, report):
            report(f"starting {spec.name}", 0)
            try:
                worker = WorkerPeer(spec, engine.tokenizer)
                stack.callback(worker.close)
                check_output(worker, engine)
            except PeerError as error:
                notes.failures[spec.name] = str(error)
            else:
                notes.versions[spec.family] = worker.version
                peers.append(worker)
        yield peers


def check_output(worker: WorkerPeer, engine: KVBoost) -> None:
    """Raise `PeerError` unless the worker's greedy tokens are likely ones for KVBoost too."""
    prompt = engine.tokenizer.encode(prose.sentences()[0])
    tokens = worker.complete(prompt, CHECKED_TOKENS)
    scored = engine.generate([*prompt, *tokens], 1, prompt_logprobs=1).prompt_logprobs
    if mean(each.top[0][1] - each.logprob for each in scored[-len(tokens) :]) > MAX_REGRET:
        worker.close()
        raise PeerError(f"its output is not this model's: {engine.tokenizer.decode(tokens)!r}")


def _worker_specs(
    families: list[str],
    name: str,
    engine: KVBoost,
    plan: Plan,
    longest: int,
    notes: PeerNotes,
    report: Report,
) -> list[WorkerSpec]:
    specs: list[WorkerSpec] = []
    threads, cache_tokens = client_of(engine).runner.kernels.threads, 2 * longest + 1024
    options, weight_format = engine.options, "fp16"
    if "openvino" in families:
        source = name
        if (file := gguf_path(name, options)) and plan.source_model:
            source, options = plan.source_model, source_options(options)
            bits = 8 * _size(file) / load_model(source, options).num_parameters()
            weight_format = openvino_peer.nearest_format(bits)
        report(f"exporting {source} for OpenVINO, unless an earlier run did", 0)
        python, checkpoint = plan.interpreters["openvino"], _folder(source, options)
        try:
            folder = openvino_peer.export(python, source, checkpoint, weight_format, plan.exports)
        except PeerError as error:
            notes.failures[openvino_peer.FAMILY] = str(error)
        else:
            specs += openvino_peer.openvino_specs(python, folder, threads, cache_tokens)
    if "vllm" in families:
        cache_bytes = cache_tokens * client_of(engine).runner.cache_spec.bytes_per_token
        specs += vllm_peer.vllm_specs(plan, _folder(name, options), threads, longest, cache_bytes)
    return specs


def _folder(name: str, options: Options) -> Path:
    """Return the local folder of a checkpoint that has been loaded before."""
    if not (folder := folder_of(name, options)):
        raise ModelError(f"the files of {name} are not in the hub's cache")
    return folder.absolute()


def _size(file: Path) -> int:
    """Return the bytes of a GGUF file, with its other parts if it is split."""
    stem = re.sub(r"-\d{5}-of-\d{5}\.gguf$", "", file.name)
    is_part = re.compile(re.escape(stem) + r"(-\d{5}-of-\d{5}\.gguf)?").fullmatch
    return sum(x.stat().st_size for x in file.parent.iterdir() if is_part(x.name))
