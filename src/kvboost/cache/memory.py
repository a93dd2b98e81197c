"""How much memory the pool may take when the user did not say."""

import psutil
import torch

from kvboost.containers import memory_left

SHARE_OF_FREE = 0.25


def default_budget(device: torch.device) -> int:
    return int(free_memory(device) * SHARE_OF_FREE)


def free_memory(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else free_host_memory()


def free_host_memory() -> int:
    return min([psutil.virtual_memory().available, *memory_left()])
