"""Reads the memory and CPU limits that control groups (cgroups) put on this process."""

from collections.abc import Iterator
from pathlib import Path

MEMBERSHIP, MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def memory_left(membership: Path = MEMBERSHIP, mount: Path = MOUNT) -> Iterator[int]:
    """Yield the bytes left under each cgroup memory limit."""
    for group, unified in _groups("memory", membership, mount):
        limit = _read(group / ("memory.max" if unified else "memory.limit_in_bytes")).strip()
        if limit.isdigit():
            # The page cache is not counted as used, because the kernel reclaims it on demand.
            stats = dict(map(str.split, _read(group / "memory.stat").splitlines()))
            yield max(0, int(limit) - int(stats.get("anon" if unified else "total_rss", 0)))


def cores_allowed(membership: Path = MEMBERSHIP, mount: Path = MOUNT) -> Iterator[int]:
    """Yield the number of whole cores that each cgroup CPU quota allows.

    Running more threads than that gets all of them throttled.
    """
    for group, unified in _groups("cpu", membership, mount):
        files = ["cpu.max"] if unified else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        match " ".join(_read(group / name) for name in files).split():
            case [quota, period] if quota.isdigit() and period.isdigit():
                yield max(1, int(quota) // int(period))


def _groups(controller: str, membership: Path, mount: Path) -> Iterator[tuple[Path, bool]]:
    """Yield the process's cgroup and its ancestors, each with whether it is cgroup v2."""
    for line in _read(membership).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root, leaf = mount / controller if controllers else mount, Path(path.lstrip("/"))
            yield from ((root / group, not controllers) for group in (leaf, *leaf.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
