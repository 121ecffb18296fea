"""The RAM that a job could take: what the host has available, within the limits of our cgroup and Slurm job."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping

from gpuprobe.backends.base import meminfo, read_number, read_numbers, read_text
from gpuprobe.snapshot import HostMemory
from gpuprobe.units import MIB

_CGROUPS = "/sys/fs/cgroup"
# The controller in /proc/self/cgroup -> its folder, the files of limit and use, and memory.stat's prefix for a subtree.
_CGROUP_VERSIONS = {
    "": (_CGROUPS, "memory.max", "memory.current", ""),
    "memory": (f"{_CGROUPS}/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
# Slurm's variable in MiB -> the variable that counts what it is given for.
_SLURM_LIMITS = {
    "SLURM_MEM_PER_NODE": None,
    "SLURM_MEM_PER_CPU": "SLURM_CPUS_ON_NODE",
    "SLURM_MEM_PER_GPU": "SLURM_GPUS_ON_NODE",
}


def host_memory() -> HostMemory | None:
    """The whole host's, for a daemon, whose own limits are not its callers'."""
    total, available = meminfo()
    return None if available is None else HostMemory(available_bytes=available, total_bytes=total)


def own_memory() -> HostMemory | None:
    """The least that any limit leaves to a job that this process starts."""
    if (host := host_memory()) is None:
        return None
    limits = [host, *_cgroup_limits(), *_slurm_limits(os.environ)]
    least = min(limits, key=lambda limit: limit.available_bytes)
    total = min((limit.total_bytes for limit in limits if limit.total_bytes is not None), default=None)
    return HostMemory(available_bytes=least.available_bytes, total_bytes=total, limited_by=least.limited_by)


def _cgroup_limits() -> Iterator[HostMemory]:
    """Of our cgroup and each one above it. In a container, the mount's root is the container's own."""
    for line in (read_text("/proc/self/cgroup") or "").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        version = next(filter(None, map(_CGROUP_VERSIONS.get, controllers.split(","))), None)
        if version is None:
            continue
        root, limit_file, use_file, subtree = version
        names = [name for name in path.split("/") if name not in ("", "..")]
        for folder in ("/".join([root, *names[:depth]]) for depth in range(len(names) + 1)):
            if (limit := read_number(f"{folder}/{limit_file}")) is not None:
                # The kernel drops cached files before it kills anything.
                parts = read_numbers(f"{folder}/memory.stat")
                cached = parts.get(f"{subtree}active_file", 0) + parts.get(f"{subtree}inactive_file", 0)
                held = max(0, (read_number(f"{folder}/{use_file}") or 0) - cached)
                owner = "its Slurm job" if "slurm" in folder and "/job_" in folder else "its cgroup"
                yield HostMemory(available_bytes=max(0, limit - held), total_bytes=limit, limited_by=owner)


def _slurm_limits(environ: Mapping[str, str]) -> Iterator[HostMemory]:
    """Slurm may enforce these by polling, with no cgroup. A size of 0 means the whole node."""
    for size_variable, count_variable in _SLURM_LIMITS.items():
        size, count = environ.get(size_variable, ""), environ.get(count_variable, "") if count_variable else "1"
        if all(text.isdecimal() and len(text) < 12 for text in (size, count)) and (limit := int(size) * int(count)):
            yield HostMemory(available_bytes=limit * MIB, total_bytes=limit * MIB, limited_by="its Slurm job")
