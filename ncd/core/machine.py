"""How much memory this process may use: the machine's, or less in a container or a Slurm job."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil


def memory_limit(root: Path = Path("/")) -> int:
    """The lowest of the limits, in bytes."""
    return min(_limits(root))


def _limits(root: Path) -> Iterator[int]:
    yield psutil.virtual_memory().total
    # In MiB, where 0 means all. Slurm may enforce these by watching, without a cgroup.
    node, per_cpu, cpus = (
        int(text) if (text := os.environ.get(f"SLURM_{name}", "")).isdecimal() else 0
        for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")
    )
    if asked := node or per_cpu * max(cpus, 1):
        yield asked * 2**20
    for file in _cgroup_files(root):
        with suppress(OSError, ValueError):  # Absent, or "max".
            yield int(file.read_text())


def _cgroup_files(root: Path) -> Iterator[Path]:
    """The limits of the process's cgroup and of those above it, in versions 2 and 1."""
    if not (own := root / "proc/self/cgroup").exists():
        return
    for line in own.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            group = PurePosixPath(path.lstrip("/"))
            for each in (group, *group.parents):
                yield root / "sys/fs/cgroup" / controllers / each / name
