"""How much of the machine this process may use: what it can see, less what its control groups forbid."""

import os
import re
from pathlib import Path

_ROOT = Path("/")


def usable_threads(root: Path = _ROOT) -> int:
    """More threads than a CPU quota allows would all be frozen together once it is spent."""
    version_1 = zip(_limits(root, "cpu", "cpu.cfs_quota_us"), _limits(root, "cpu", "cpu.cfs_period_us"), strict=True)
    quotas = [*(tuple(text.split()) for text in _limits(root, "", "cpu.max")), *version_1]
    allowed = [int(quota) // int(period) for quota, period in quotas if quota.isdigit()]
    return max(min([_physical_cores(root), *allowed]), 1)


def usable_memory(root: Path = _ROOT) -> int:
    available = re.findall(r"MemAvailable:\s+(\d+) kB", (root / "proc/meminfo").read_text())
    limits = [*_limits(root, "", "memory.max"), *_limits(root, "memory", "memory.limit_in_bytes")]
    return min([int(available[0]) * 1024, *(int(limit) for limit in limits if limit.isdigit())])


def _physical_cores(root: Path) -> int:
    """Two threads of one core share its multipliers, so the second adds only waiting."""
    paths = [root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list" for cpu in os.sched_getaffinity(0)]
    return len({path.read_text() if path.exists() else path for path in paths})


def _limits(root: Path, controller: str, name: str) -> list[str]:
    """A setting's values in our control group and in all above it. Version 2 names no controller."""
    values = []
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if controller in controllers.split(","):
            for folder in (Path(group), *Path(group).parents):
                if (path := root / "sys/fs/cgroup" / controller / folder.relative_to("/") / name).exists():
                    values.append(path.read_text().strip())
    return values
