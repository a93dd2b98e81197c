"""The limits that a container puts on this process."""

from collections.abc import Iterator
from pathlib import Path

MEMBERSHIP, MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def memory_left(membership: Path = MEMBERSHIP, mount: Path = MOUNT) -> Iterator[int]:
    """Bytes left under each memory limit."""
    for group, unified in _groups("memory", membership, mount):
        limit = _read(group / ("memory.max" if unified else "memory.limit_in_bytes")).strip()
        if limit.isdigit():
            # Cached files are left out, as the kernel gives them up on demand.
            stats = dict(map(str.split, _read(group / "memory.stat").splitlines()))
            yield max(0, int(limit) - int(stats.get("anon" if unified else "total_rss", 0)))


def cores_allowed(membership: Path = MEMBERSHIP, mount: Path = MOUNT) -> Iterator[int]:
    """Whole cores that each CPU quota pays for. A thread beyond them would stall the others."""
    for group, unified in _groups("cpu", membership, mount):
        files = ["cpu.max"] if unified else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        match " ".join(_read(group / name) for name in files).split():
            case [quota, period] if quota.isdigit() and period.isdigit():
                yield max(1, int(quota) // int(period))


def _groups(controller: str, membership: Path, mount: Path) -> Iterator[tuple[Path, bool]]:
    """The process's control group and those above it, and whether each is of version 2."""
    for line in _read(membership).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            top, own = mount / controller if controllers else mount, Path(path.lstrip("/"))
            yield from ((top / group, not controllers) for group in (own, *own.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
