"""Measures free memory, from which the cache's default budget is derived."""

import psutil
import torch

from kvboost.containers import memory_left

FREE_MEMORY_SHARE = 0.25


def default_budget(device: torch.device) -> int:
    """Return the bytes that the cache may take on `device` if the user sets no budget."""
    return int(free_memory(device) * FREE_MEMORY_SHARE)


def free_memory(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else free_host_memory()


def free_host_memory() -> int:
    """Return the host's available bytes, or what a container's limit leaves if that is less."""
    return min([psutil.virtual_memory().available, *memory_left()])
