"""How much memory the pool may take when the user did not say."""

from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

SHARE_OF_FREE = 0.25


def default_budget(device: torch.device) -> int:
    if device.type == "cuda":
        free = torch.cuda.mem_get_info(device)[0]
    else:
        free = min([psutil.virtual_memory().available, *room_in_containers()])
    return int(free * SHARE_OF_FREE)


def room_in_containers(
    membership: Path = Path("/proc/self/cgroup"), mount: Path = Path("/sys/fs/cgroup")
) -> Iterator[int]:
    """Bytes left under each memory limit that this process is subject to."""
    for line in _read(membership).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            top, limit_file, held_field = mount, "memory.max", "anon"
        elif "memory" in controllers.split(","):
            top, limit_file, held_field = mount / "memory", "memory.limit_in_bytes", "total_rss"
        else:
            continue
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            if (limit := _read(top / group / limit_file).strip()).isdigit():
                # Cached files are left out, as the kernel gives them up on demand.
                stats = dict(map(str.split, _read(top / group / "memory.stat").splitlines()))
                yield max(0, int(limit) - int(stats.get(held_field, 0)))


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
