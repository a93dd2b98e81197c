"""Decides how many of a model's layers stay resident on the compute device."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from torch import nn

from kvboost.cache.memory import free_memory
from kvboost.errors import OptionError
from kvboost.model.layers.experts import follows_interface, projection_names
from kvboost.model.layers.replacements import Experts
from kvboost.model.layers.weights import Packer, source_of

RESIDENT_SHARE = 0.85  # a model that needs more of the free memory than this is streamed
STREAMED_SHARE = 0.5  # the share of the free memory that a streamed model then takes

log = logging.getLogger("kvboost")


@dataclass(frozen=True)
class Placement:
    """The split of a model's layers into resident and streamed ones."""

    resident: int  # the number of leading layers that stay on the device
    buffer: int  # the bytes of each of the two streaming buffers


def plan_placement(
    model: Any, layers: Sequence[str], packer: Packer, budget: int | None
) -> Placement | None:
    """Return the placement that fits the weight budget, or None if the whole model is resident."""
    sizes, fixed = _packed_sizes(model, layers, packer)
    total, is_automatic = fixed + sum(sizes), budget is None
    if budget is None:
        free = free_memory(packer.device)
        already_on_device = model.device.type == packer.device.type != "cpu"  # so it is not copied
        if total <= RESIDENT_SHARE * free or already_on_device or not layers:
            return None
        budget = max(int(STREAMED_SHARE * free), fixed + 2 * max(sizes))
    if total <= budget:
        return None
    if not layers:
        raise OptionError(
            f"this model's layers cannot be streamed; give a weight_budget of {total}"
        )
    if budget < (minimum := min(total, fixed + 2 * max(sizes))):
        raise OptionError(
            f"weight_budget is {budget:,}, but the embeddings and two buffers of one layer each "
            f"take {minimum:,} bytes; give at least {-(-minimum // 10**6)}MB"
        )
    resident = sum(minimum + sum(sizes[: n + 1]) <= budget for n in range(len(sizes)))
    if is_automatic:
        message = "%.1f GB of weights do not fit in free memory, so %d of %d layers are streamed"
        log.warning(message, total / 1e9, len(sizes) - resident, len(sizes))
    return Placement(resident, max(sizes))


def _packed_sizes(model: Any, layers: Sequence[str], packer: Packer) -> tuple[list[int], int]:
    """Return the packed bytes of each layer's matrices, and of all other weights together."""
    sizes, seen = dict.fromkeys([*layers, ""], 0), set()
    for name, module in model.named_modules():
        layer = next(
            (layer_name for layer_name in layers if f"{name}.".startswith(f"{layer_name}.")), ""
        )
        source = source_of(module)
        if source and id(source.stored[0]) not in seen:
            seen.add(id(source.stored[0]))
            sizes[layer] += packer.size_of(source)
        elif follows_interface(module):
            for key in projection_names(module):
                for source in chain.from_iterable(Experts.sources(module, key)):
                    seen.update(id(x) for x in source.stored if isinstance(x, nn.Parameter))
                    sizes[layer] += packer.size_of(source)
        elif not source:
            sizes[""] += 4 * sum(x.numel() for x in module.parameters(recurse=False))
    return [sizes[layer_name] for layer_name in layers], sizes[""]
