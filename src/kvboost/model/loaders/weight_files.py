"""Chooses a checkpoint's weight files among those that training left, and memory-maps them."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_utils import load_state_dict

from kvboost.errors import ModelError
from kvboost.model.loaders.checkpoint import Checkpoint, check_downloaded

# What torch.compile, FSDP and activation checkpointing put anywhere in a name.
WRAPPERS = re.compile(r"\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
# What DDP, DeepSpeed, Lightning and PEFT put before every name.
PREFIXES = "module.", "_forward_module.", "base_model.model."
# Files that are not a model in the format of `transformers`, and what to do about each.
OTHER_FORMATS = {
    "global_step*": "{file} is a DeepSpeed checkpoint, so convert it with zero_to_fp32.py",
    "pytorch_model_fsdp_*": "{file} is sharded by FSDP, so run `accelerate merge-weights` on it",
    "*.distcp": "{file} is sharded by FSDP, so run `accelerate merge-weights` on the folder",
    "consolidated*": "{file} is in Meta's or Mistral's format, so convert it for `transformers`",
    "*.safetensors": "if {file} is the whole model, rename it to model.safetensors",
}
SAMPLE = 256  # the values of each tensor by which two sets of weights are compared


@dataclass(frozen=True)
class _Files:
    """One set of files that holds all of a model's weights, unless some are missing."""

    title: str
    paths: Mapping[str, Path | None]
    weight_map: Mapping[str, str] = field(default_factory=dict)  # tensor to file, from an index

    @property
    def missing(self) -> list[str]:
        return [file for file, path in self.paths.items() if not path]

    @property
    def modified(self) -> float:
        return max(path.stat().st_mtime for path in self.paths.values() if path)

    def tensors(self) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for file, path in self.paths.items():
            for key, x in _mapped(path).items() if path else ():
                if key not in tensors or self.weight_map.get(key) == file:
                    tensors[key] = x
        return _unwrapped(tensors)


def mapped_tensors(checkpoint: Checkpoint, named_file: str | None = None) -> dict[str, Tensor]:
    """Return every tensor of a checkpoint by name, mapped but not yet read.

    `named_file` is the file or index that the config names as `transformers_weights`, if any.
    """
    sets = _named_set(checkpoint, named_file) if named_file else _sets(checkpoint)
    if not (chosen := next(sets, None)):
        raise not_a_model(checkpoint, "weights")
    if chosen.missing:
        raise ModelError(
            f"{checkpoint} lacks {chosen.missing[0]}, which is part of {chosen.title}; download "
            "or save the weights again"
        )
    tensors = chosen.tensors()
    if lora := [key for key in tensors if re.search(r"\.(base_layer|modules_to_save)\.", key)]:
        raise ModelError(
            f"{checkpoint} holds a PEFT model that was not merged, as {min(lora)} shows; save it "
            "after merge_and_unload(), or save only the adapter and use load_adapter"
        )
    for other in sets if checkpoint.folder else ():
        if _may_be_newer(other, chosen) and _differs(other, tensors):
            raise ModelError(
                f"{checkpoint} holds different weights in {chosen.title} and in {other.title}; "
                "remove the stale ones"
            )
    adapter_files = "adapter_model.safetensors", "adapter_model.bin"
    if checkpoint.path("adapter_config.json") and any(map(checkpoint.path, adapter_files)):
        raise ModelError(
            f"{checkpoint} holds an adapter beside full weights; if they are merged with it, "
            "remove the adapter's files, or else move them to another folder and use load_adapter"
        )
    return tensors


def not_a_model(checkpoint: Checkpoint, lacking: str) -> ModelError:
    """Return the error for a checkpoint that has no `lacking`, with advice from what it has."""
    if adapter := checkpoint.json("adapter_config.json"):
        base = adapter.get("base_model_name_or_path") or "its base model"
        return ModelError(
            f"{checkpoint} holds only an adapter; serve {base}, and add the adapter with "
            f"load_adapter or `kvboost serve --adapter NAME={checkpoint}`"
        )
    advice = "save the model with save_pretrained, or download it again"
    if saved := checkpoint.glob("*/config.json") + checkpoint.glob("*/adapter_config.json"):
        last = max(saved, key=lambda x: [int(n) for n in re.findall(r"\d+", x.parent.name)])
        advice = f"give one of its subfolders, such as {last.parent}"
    elif lacking == "config.json" and checkpoint.glob("*model*.safetensors"):
        advice = "copy it from the model that these weights were trained from"
    else:
        for pattern, remedy in OTHER_FORMATS.items():
            if found := checkpoint.glob(pattern):
                advice = remedy.format(file=found[0])
                break
    return ModelError(f"{checkpoint} has no {lacking}; {advice}")


def _sets(checkpoint: Checkpoint) -> Iterator[_Files]:
    """Yield the sets of weight files, in the order in which `transformers` prefers them."""
    options = checkpoint.options
    variant = f".{options.variant}" if options.variant else ""
    kinds = [("model", "safetensors")] * (options.use_safetensors is not False)
    kinds += [("pytorch_model", "bin")] * (options.use_safetensors is not True)
    for stem, suffix in kinds:
        yield from _named_set(checkpoint, f"{stem}{variant}.{suffix}")
        indexed = next(_named_set(checkpoint, f"{stem}.{suffix}.index{variant}.json"), None)
        if indexed and not indexed.missing:
            yield indexed
            continue
        # The index is absent, or is left from an earlier save with other shards.
        numbered = _numbered_sets(checkpoint, stem + variant, suffix)
        yield from sorted(numbered + ([indexed] if indexed else []), key=lambda x: len(x.missing))


def _named_set(checkpoint: Checkpoint, file: str) -> Iterator[_Files]:
    """Yield the set that is this weight file, or that this index lists, if the file exists."""
    if not (path := checkpoint.path(_inside(checkpoint, file))):
        return
    if path.suffix != ".json":
        yield _Files(file, {file: path})
        return
    weight_map = (checkpoint.json(file) or {}).get("weight_map")
    if not weight_map or not isinstance(weight_map, dict):
        raise ModelError(f"{path} has no weight_map; remove it, or save the weights again")
    shards = [_inside(checkpoint, shard) for shard in sorted(set(weight_map.values()))]
    yield _Files(f"the shards of {file}", {x: checkpoint.path(x) for x in shards}, weight_map)


def _numbered_sets(checkpoint: Checkpoint, stem: str, suffix: str) -> list[_Files]:
    """Return the sets of shards in a folder, going by names such as model-00001-of-00004."""
    found = (
        re.fullmatch(r".*-(\d+)-of-(\d{1,5})", x.stem)
        for x in checkpoint.glob(f"{stem}-*.{suffix}")
    )
    sets = []
    for width, total in sorted({(len(match[1]), match[2]) for match in found if match}):
        shards = [f"{stem}-{n + 1:0{width}}-of-{total}.{suffix}" for n in range(int(total))]
        if shards:
            title = f"{stem}-*-of-{total}.{suffix}"
            sets.append(_Files(title, {x: checkpoint.path(x) for x in shards}))
    return sets


def _inside(checkpoint: Checkpoint, file: str) -> str:
    if Path(file).is_absolute() or ".." in Path(file).parts:
        raise ModelError(f"{checkpoint} names the weight file {file}, which is outside its folder")
    return file


def _mapped(path: Path) -> dict[str, Tensor]:
    check_downloaded(path)
    try:
        tensors: dict[str, Any] = load_state_dict(path)  # a pickle may hold only tensors
        return {key: x for key, x in tensors.items() if isinstance(x, Tensor)}
    except Exception as error:  # each format has its own exception types
        reason = str(error).partition("\n")[0].partition(". ")[0]
        raise ModelError(
            f"the weights in {path} are cut short or damaged ({reason}); download them again"
        ) from error


def _unwrapped(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors under the names that the model had before training wrapped it."""
    tensors = {WRAPPERS.sub("", key): x for key, x in tensors.items()}
    for prefix in PREFIXES:
        if tensors and all(key.startswith(prefix) for key in tensors):
            return _unwrapped({key.removeprefix(prefix): x for key, x in tensors.items()})
    return tensors


def _may_be_newer(other: _Files, chosen: _Files) -> bool:
    """Return whether `other` may be the set that was saved last. An older pickle is a leftover."""
    same_format = len({Path(file).suffix for file in (*other.paths, *chosen.paths)}) == 1
    return not other.missing and (same_format or other.modified > chosen.modified)


def _differs(other: _Files, tensors: Mapping[str, Tensor]) -> bool:
    """Return whether a readable set has other values, beyond rounding to another dtype."""
    with suppress(ModelError):
        theirs = other.tensors()
        return not all(_same_start(x, theirs[key]) for key, x in tensors.items() if key in theirs)
    return False


def _same_start(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape:
        return False
    a, b = (x.flatten()[:SAMPLE].double() for x in (first, second))
    rounding = 0 if first.dtype == second.dtype else 2**-7
    return torch.allclose(a, b, rounding, rounding * 1e-5, equal_nan=True)
