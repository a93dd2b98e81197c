"""One run of `kvboost calibrate`: collect examples, train, check on held-out prompts, and save."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from hashlib import sha256
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from kvboost.api import KVBoost, client_of
from kvboost.api.replay import conversation_numbers
from kvboost.calibration.examples import Example, Report, collect_examples
from kvboost.calibration.files import write_whole
from kvboost.calibration.trainer import Trainer
from kvboost.chat.prompts import Prompt
from kvboost.errors import ModelError, OptionError, PromptError
from kvboost.model import ModelIdentity
from kvboost.model.layers.calibration import calibration_bytes
from kvboost.options import Generation

HELD_OUT_SHARE = 0.2  # of the conversations; the last ones, since a deployment meets later prompts
MIN_TRAINING, MIN_HELD_OUT = 8, 2  # examples
MIN_GAIN = 0.1  # the share of the KL divergence that a calibration must remove


@dataclass(frozen=True)
class Outcome:
    """What a calibration does to the KL divergence over the replies to held-out prompts."""

    recompute_ratio: float
    trained_on: int
    held_out: int
    divergence_without: float
    divergence_with: float
    helped: bool  # by `MIN_GAIN`, and by two standard errors. If not, no file was written


def calibrate(
    model: Any,
    engine: KVBoost,
    prompts: Sequence[Prompt],
    corpus: Sequence[Prompt],
    generation: Generation,
    epochs: int,
    output: Path,
    report: Report,
) -> Outcome:
    """Calibrate an engine's settings. `model` is the engine's, with its weights intact."""
    client, ratio = client_of(engine), engine.options.recompute_ratio
    _check_supported(engine)
    encoded = (x.request.prompt.tolist() for x in client.inputs.for_batch(prompts, generation))
    tokens = [*map(list, dict.fromkeys(map(tuple, encoded)))]  # a repeat would teach nothing new
    fingerprint = ModelIdentity(model, engine.options).weights
    inputs = fingerprint, engine.options, engine.kernels, tokens, corpus, generation
    folder = _work_folder(output, sha256(repr(inputs).encode()).hexdigest())

    _check_disk_space(folder, sum(map(len, tokens)) * engine.support.bytes_per_token)

    served = replace(engine.options, calibration=str(output))  # repair as it will be with the file
    files = collect_examples(
        client, tokens, corpus, generation, served, folder, _first_half(report)
    )
    training, held_out = _split(files, conversation_numbers(tokens))
    if len(training) < MIN_TRAINING or len(held_out) < MIN_HELD_OUT:
        shutil.rmtree(folder)
        raise PromptError(
            f"{len(files)} of the {len(tokens)} distinct prompts used moved text. A calibration "
            f"needs {MIN_TRAINING} to learn from and {MIN_HELD_OUT} of other conversations to "
            "check; give more prompts, or --warm the text that they quote"
        )
    trainer = Trainer(model, engine.device, client.runner.cache_spec.dtype)
    trainer.train(training, epochs, folder / f"checkpoint-{epochs}.pt", _second_half(report))

    report("checking the held-out prompts", 1)
    pairs = [
        (trainer.reply_divergence(example, False), trainer.reply_divergence(example, True))
        for example in map(Example.load, held_out)
    ]
    without, corrected = map(fmean, zip(*pairs, strict=True))
    error = stdev(before - after for before, after in pairs) / len(pairs) ** 0.5
    if helped := without - corrected > max(MIN_GAIN * without, 2 * error):
        write_whole(output, calibration_bytes(trainer.corrections, fingerprint, ratio))
    shutil.rmtree(folder)
    return Outcome(ratio, len(training), len(pairs), without, corrected, helped)


def _check_supported(engine: KVBoost) -> None:
    runner, family = client_of(engine).runner, engine.support.family
    if not engine.support.moved_text:
        raise ModelError(f"this {family} model moves no text: {engine.support.reason}")
    if runner.needs_snapshots or not runner.query_layers:
        kind = "recurrent layers" if runner.needs_snapshots else "no known query projection"
        raise ModelError(f"this {family} model cannot be calibrated, since it has {kind}")


def _work_folder(output: Path, key: str) -> Path:
    """Return the folder of this run's examples, emptied if it is left from another run."""
    folder = output.with_name(f"{output.name}.work")
    if folder.exists() and not (stamp := folder / "run").is_file():
        raise OptionError(f"{folder} is in the way, since calibrate keeps its examples there")
    if folder.exists() and stamp.read_text() != key:
        shutil.rmtree(folder)
    folder.mkdir(mode=0o700, exist_ok=True)  # KV reveals its prompts
    (folder / "run").write_text(key)
    return folder


def _check_disk_space(folder: Path, needed: int) -> None:
    available = shutil.disk_usage(folder).free + sum(x.stat().st_size for x in folder.iterdir())
    if needed > available:
        raise OptionError(
            f"the prompts' KV may take {needed / 1e9:.1f} GB in {folder}, which has room for "
            f"{available / 1e9:.1f} GB; give fewer prompts, or an --output on another disk"
        )


def _split(files: Mapping[int, Path], conversations: list[int]) -> tuple[list[Path], list[Path]]:
    """Return the examples to train on, and those of the last conversations to hold out."""
    distinct = sorted({conversations[number] for number in files})
    trained = set(distinct[: round((1 - HELD_OUT_SHARE) * len(distinct))])
    return (
        [file for number, file in files.items() if conversations[number] in trained],
        [file for number, file in files.items() if conversations[number] not in trained],
    )


def _first_half(report: Report) -> Report:
    return lambda message, share: report(message, share / 2)


def _second_half(report: Report) -> Report:
    return lambda message, share: report(message, (1 + share) / 2)
