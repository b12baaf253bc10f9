"""How much of the machine this process may use: what it can see, less what its control groups forbid."""

import os
import re
from collections.abc import Collection
from pathlib import Path

_ROOT = Path("/")


def usable_threads(root: Path = _ROOT) -> int:
    """More threads than a CPU quota allows would all be frozen together once it is spent."""
    version_1 = zip(_limits(root, "cpu", "cpu.cfs_quota_us"), _limits(root, "cpu", "cpu.cfs_period_us"), strict=True)
    quotas = [*(tuple(text.split()) for text in _limits(root, "", "cpu.max")), *version_1]
    allowed = [int(quota) // int(period) for quota, period in quotas if quota.isdigit()]
    return max(min([physical_cores(os.sched_getaffinity(0), root), *allowed]), 1)


def usable_memory(root: Path = _ROOT) -> int:
    available = re.findall(r"MemAvailable:\s+(\d+) kB", (root / "proc/meminfo").read_text())
    limits = [*_limits(root, "", "memory.max"), *_limits(root, "memory", "memory.limit_in_bytes")]
    return min([int(available[0]) * 1024, *(int(limit) for limit in limits if limit.isdigit())])


def numa_nodes(root: Path = _ROOT) -> list[set[int]]:
    """The cores that it may use, in groups that each have memory of their own."""
    return list(filter(None, (cores & os.sched_getaffinity(0) for cores in _all_numa_nodes(root))))


def has_several_numa_nodes(root: Path = _ROOT) -> bool:
    """Whether or not it may use them all. A file's pages lie on whichever node read them first."""
    return len(_all_numa_nodes(root)) > 1


def parse_cores(text: str) -> set[int]:
    """As Linux lists them: 0-3,8."""
    ranges = [re.fullmatch(r"\s*(\d{1,4})(?:-(\d{1,4}))?\s*", part, re.ASCII) for part in text.split(",")]
    if not all(found and int(found[1]) <= int(found[2] or found[1]) for found in ranges):
        raise ValueError(f"{text[:40]!r} is not a list of cores like 0-7 or 0-3,8-11")
    return {core for x in ranges if x for core in range(int(x[1]), int(x[2] or x[1]) + 1)}


def spell_cores(cores: Collection[int]) -> str:
    firsts, lasts = (sorted(core for core in cores if core + side not in cores) for side in (-1, 1))
    return ",".join(f"{first}" + f"-{last}" * (last > first) for first, last in zip(firsts, lasts, strict=True))


def physical_cores(cores: Collection[int], root: Path = _ROOT) -> int:
    """Two threads of one core share its multipliers, so the second adds only waiting."""
    return len(one_for_each_core(cores, root))


def one_for_each_core(cores: Collection[int], root: Path = _ROOT) -> list[int]:
    paths = {cpu: root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list" for cpu in sorted(cores)}
    return list({path.read_text() if path.exists() else path: cpu for cpu, path in paths.items()}.values())


def _all_numa_nodes(root: Path) -> list[set[int]]:
    lists = sorted(root.glob("sys/devices/system/node/node*/cpulist"), key=lambda path: int(path.parent.name[4:]))
    return [parse_cores(text) for path in lists if (text := path.read_text().strip())]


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
