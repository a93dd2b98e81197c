"""How many of a model's layers stay on the compute device."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kvboost.cache.memory import free_memory
from kvboost.errors import OptionError
from kvboost.model.layers.replacements import Experts
from kvboost.model.layers.weights import Packer, source_of

MOST_OF_FREE, SHARE_OF_FREE = 0.85, 0.5  # that a model may take whole, and if it is streamed

log = logging.getLogger("kvboost")


@dataclass(frozen=True)
class Residence:
    resident: int  # the first so many layers
    buffer: int  # bytes


def plan_residence(
    model: Any, layers: Sequence[str], packer: Packer, budget: int | None
) -> Residence | None:
    """None if the whole model stays."""
    sizes, fixed = _sizes(model, layers, packer)
    total, chosen = fixed + sum(sizes), budget is None
    if budget is None:
        free = free_memory(packer.device)
        is_there = model.device.type == packer.device.type != "cpu"  # and is not copied
        if total <= MOST_OF_FREE * free or is_there or not layers:
            return None
        budget = max(int(SHARE_OF_FREE * free), fixed + 2 * max(sizes))
    if total <= budget:
        return None
    if not layers:
        raise OptionError(
            f"this model's layers cannot be streamed; give a weight_budget of {total}"
        )
    if budget < (least := min(total, fixed + 2 * max(sizes))):
        raise OptionError(
            f"weight_budget is {budget:,}, but the embeddings and two buffers of one layer each "
            f"take {least:,} bytes; give at least {-(-least // 10**6)}MB"
        )
    resident = sum(least + sum(sizes[: n + 1]) <= budget for n in range(len(sizes)))
    if chosen:
        message = "%.1f GB of weights do not fit in free memory, so %d of %d layers are streamed"
        log.warning(message, total / 1e9, len(sizes) - resident, len(sizes))
    return Residence(resident, max(sizes))


def _sizes(model: Any, layers: Sequence[str], packer: Packer) -> tuple[list[int], int]:
    """The bytes of each layer's matrices, and of all else, once they are packed."""
    sizes, seen = dict.fromkeys([*layers, ""], 0), set()
    for name, module in model.named_modules():
        layer = next((each for each in layers if f"{name}.".startswith(f"{each}.")), "")
        source = source_of(module)
        if source and id(source.stored[0]) not in seen:
            seen.add(id(source.stored[0]))
            sizes[layer] += packer.size_of(source)
        elif Experts.fits(module):
            sizes[layer] += sum(packer.size_of(x) for pair in Experts.sources(module) for x in pair)
        elif not source:
            sizes[""] += 4 * sum(x.numel() for x in module.parameters(recurse=False))
    return [sizes[each] for each in layers], sizes[""]
