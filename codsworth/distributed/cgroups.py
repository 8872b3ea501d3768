"""The limits that a container or Slurm sets through Linux control groups, version 1 or 2."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

ROOT = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def _folders(controller: str, root: Path, membership: Path) -> Iterator[Path]:
    """This process's group and its ancestors, since a limit on any of them binds."""
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            yield from (root / controllers / folder for folder in (group, *group.parents))


def cpu_quota(root: Path = ROOT, membership: Path = MEMBERSHIP) -> float | None:
    """In cores."""
    quotas = []
    for folder in _folders("cpu", root, membership):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # absent, or "max"
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                quotas += [quota / period] if quota > 0 else []
    return min(quotas, default=None)


def memory_room(root: Path = ROOT, membership: Path = MEMBERSHIP) -> int | None:
    """Bytes left under the tightest limit. Cached files don't count as used, because the kernel drops them first."""
    rooms = []
    for folder in _folders("memory", root, membership):
        for name, keys in (("memory.max", ("anon", "shmem")), ("memory.limit_in_bytes", ("total_rss", "total_shmem"))):
            with suppress(OSError, ValueError):
                stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                rooms.append(int((folder / name).read_text()) - sum(int(stat.get(key, 0)) for key in keys))
    return min(rooms, default=None)
